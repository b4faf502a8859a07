"""Ape-X's settings take effect."""

import pytest
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer
from rllib_mabuffers.algorithms.apex_networks import ApexLearner
from tests.algorithms.helpers import trained
from tests.algorithms.test_settings import curious
from tests.apex.helpers import small, two_agents
from tests.apex.test_parts import runner


@pytest.mark.usefixtures("ray_running")
def test_evaluation_may_explore_at_the_configs_epsilon():
    config = small().training(epsilon=[[0, 0.25], [10**9, 0.25]])  # A schedule gives tensors.
    config.evaluation(
        evaluation_interval=1, evaluation_duration=2, evaluation_config={"explore": True}
    )
    with trained(config) as (algo, result):
        assert result["evaluation"]["env_runners"]["episode_len_mean"] > 0
        assert algo.eval_env_runner.module.epsilon_schedule.get_current_value() == 0.25
        algo.config.replay_buffer_config["prioritized_replay_beta"] = 1
        with pytest.warns(UserWarning, match=r"beta'\] has no effect.*schedule"):
            algo.train()


def test_the_ladder_holds_with_epsilon_in_the_model_config():
    for index, expected in [(1, 0.4), (2, 0.4**8)]:
        config = two_agents(small(runners=2)).rl_module(model_config={"epsilon": 0.9})
        with pytest.warns(UserWarning, match="ignores epsilon"):
            one = runner(config, index)
        one.feed(MultiAgentPrioritizedReplayBuffer())
        for module in one.module.values():
            assert module.epsilon_schedule.get_current_value() == pytest.approx(expected)


class Mine(DQNTorchLearner):
    pass


@pytest.mark.parametrize("given", [None, DQNTorchLearner, Mine])
def test_adam_epsilon_reaches_the_optimizer_of_any_dqn_learner(given):
    config = small().training(adam_epsilon=1.5e-4).training(learner_class=given)
    spaces = runner(config, 0).get_spaces()
    learner = config.build_learner_group(spaces=spaces)._learner
    assert isinstance(learner, ApexLearner)
    assert isinstance(learner, given or ApexLearner)
    assert learner.get_optimizer().param_groups[0]["eps"] == 1.5e-4


@pytest.mark.usefixtures("ray_running")
def test_a_connector_that_the_learner_adds_is_refused():
    with pytest.raises(ValueError, match="no learner connector runs"):
        curious(small()).build_algo()
