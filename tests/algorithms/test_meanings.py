"""Settings and spaces mean what they say, where RLlib's own algorithms take them otherwise."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import make_multi_agent

from rllib_mabuffers import ApexDQNConfig, DQNConfig, QMIXConfig, SACConfig
from rllib_mabuffers.algorithms.dqn_module import DQNModule

from ..apex.helpers import small
from ..batches.helpers import P
from .helpers import Counting, Strict, brief, trained, two_policies
from .teams import shared, squad
from .test_run_state import SMALL, recorded_updates

pytestmark = pytest.mark.usefixtures("ray_running")


class Notes(gym.Env):
    """Notes the actions that it is given. Each of its 6 steps pays `reward`."""

    observation_space, taken = spaces.Box(0, 1, (1,)), []

    def __init__(self, config):
        self.action_space = config.get("actions", spaces.Discrete(2))
        self.reward = config.get("reward", 1.0)

    def reset(self, *, seed=None, options=None):
        self.left = 6
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.taken.append(np.asarray(action).item())
        self.left -= 1
        return np.ones(1, np.float32), self.reward, not self.left, False, {}


def noting(config, agents=0, **env):
    Notes.taken.clear()
    config = brief(config, make_multi_agent(Notes) if agents else Notes)
    config.environment(env_config=env | {"num_agents": agents}, disable_env_checking=True)
    if isinstance(config, ApexDQNConfig):
        config.training(optimizer={"num_replay_buffer_shards": 1}).env_runners(num_env_runners=0)
    return config.rl_module(model_config=SMALL).env_runners(rollout_fragment_length=5)


@pytest.mark.parametrize("normalizes", [True, False])
def test_sac_acts_within_the_whole_bounds_and_greedily_with_the_squashed_mean(normalizes):
    config = noting(SACConfig(), actions=spaces.Box(-2, 6, (1,)))
    with trained(config.environment(normalize_actions=normalizes), 2) as (algo, _):
        assert -2 <= min(Notes.taken) < -1 and 5 < max(Notes.taken) <= 6  # noqa: PT018
        *_, weights, bias = algo.get_module().pi.parameters()
        weights.data.zero_(), bias.data.fill_(0.9)
        algo.env_runner.sample(num_timesteps=1, explore=False)
        assert Notes.taken[-1] == pytest.approx(2 + 4 * math.tanh(0.9))


@pytest.mark.parametrize(
    ("settings", "size"),
    [({}, 256), ({"train_batch_size": 64}, 64), ({"train_batch_size_per_learner": 8}, 8)],
)
def test_sac_trains_on_batches_of_the_given_size(settings, size):
    config = SACConfig().environment("Pendulum-v1").rl_module(model_config=SMALL)
    config.reporting(min_sample_timesteps_per_iteration=2, min_time_s_per_iteration=0)
    config.training(num_steps_sampled_before_learning_starts=0, **settings)
    with trained(config) as (_, result):
        assert result["learners"][P]["module_train_batch_size_mean"] == size


def test_discrete_sac_takes_no_illegal_action_and_aims_at_an_entropy_within_reach():
    config = brief(SACConfig(), Strict).rl_module(model_config=SMALL)
    config.evaluation(evaluation_interval=1, evaluation_config={"explore": False})
    with trained(config.env_runners(num_envs_per_env_runner=2), 2) as (_, result):
        assert result["evaluation"]["env_runners"]["episode_len_mean"] == 5
        assert 0 < result["learners"][P]["target_entropy"] < math.log(2)
        assert np.isfinite(result["learners"][P]["total_loss"])


@pytest.mark.parametrize("way", ["replaces a part", "adds to a part", "adds to the total"])
def test_a_sac_learner_of_the_users_changes_the_loss(way):
    class Heats(SACTorchLearner):
        def compute_loss_for_module(self, *, module_id, **kwargs):
            loss = super().compute_loss_for_module(module_id=module_id, **kwargs)
            heat = -100 * self.curr_log_alpha[module_id].sum()
            if way == "replaces a part":
                self._temp_losses[module_id, "alpha_loss"] = heat
            elif way == "adds to a part":
                self._temp_losses[module_id, "alpha_loss"] += heat
            return loss + heat * (way == "adds to the total")

    with trained(noting(SACConfig()).training(learner_class=Heats)) as (algo, result):
        assert result["learners"][P]["target_entropy"] > 0
        assert algo.get_state()["learner_group"]["learner"]["run"]["log_alphas"][P] > 0


def test_sac_takes_an_action_whose_bounds_are_equal():
    config = noting(SACConfig(), actions=spaces.Box(3, 3, (1,)))
    with trained(config.environment(normalize_actions=False)) as (_, result):
        assert set(Notes.taken) == {3}
        assert np.isfinite(result["learners"][P]["total_loss"])


def test_minus_one_is_a_value_like_any_other():
    with trained(noting(DQNConfig()).training(num_atoms=3, v_min=-1, v_max=5)) as (_, result):
        assert result["learners"][P]["atoms"] == 2
    config = noting(SACConfig(), actions=spaces.Box(-1, 1, (1,))).training(target_entropy=-1)
    assert SACConfig.from_state(config.get_state()).target_entropy == -1


def overriding(config, **overrides):
    return config.multi_agent(algorithm_config_overrides_per_module={"p1": overrides})


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(DQNConfig, "independent"), (SACConfig, "synchronized"), (ApexDQNConfig, "independent")],
)
def test_a_modules_returns_use_its_own_gamma_and_n_step(kind, mode):
    config = two_policies(noting(kind(), 2)).training(n_step=2, gamma=0.9)
    config.training(replay_buffer_config={"replay_mode": mode})
    with trained(overriding(config, gamma=0.5, n_step=3)) as (algo, _):
        spec = RLModuleSpec.from_module(algo.get_module("p0"))
        algo.add_module(
            "p2",
            spec,
            config_overrides={"gamma": 0.25},
            new_agent_to_module_mapping_fn=lambda agent, *_, **__: f"p{agent + 1}",
        )
        algo.train()
        with recorded_updates(algo) as updates:
            algo.train()
    highest = {
        m: max(own["batch"][m]["rewards"].max() for own in updates) for m in algo.config.policies
    }
    assert highest == pytest.approx({"p0": 1.9, "p1": 1.75, "p2": 1.25})


def test_a_modules_overrides_shape_its_networks():
    config = overriding(
        two_policies(noting(DQNConfig(), 2)), num_atoms=3, dueling=False, epsilon=0.5
    )
    with trained(config) as (algo, result):
        first, second = map(algo.get_module, ("p0", "p1"))
        assert (first.num_atoms, second.num_atoms, second.uses_dueling) == (1, 3, False)
        assert second.epsilon_schedule.get_current_value() == 0.5
        assert result["learners"]["p1"]["atoms"] == 0
        with pytest.raises(ValueError, match=r"'new' cannot override \['explore'\]"):
            algo.add_module("new", RLModuleSpec.from_module(first), config_overrides={"explore": 0})


def test_a_modules_model_config_is_laid_over_the_common_one():
    config = overriding(pair().rl_module(model_config=SMALL), model_config={"fcnet_hiddens": [3]})
    spec = config.get_multi_rl_module_spec(env=Counting())
    assert [spec[m].model_config["fcnet_hiddens"] for m in ("p0", "p1")] == [[8], [3]]
    assert spec["p1"].model_config["head_fcnet_hiddens"] == [8]


@pytest.mark.parametrize("name", ["gama", "twin_q"])
def test_an_override_that_nothing_reads_is_named(name):
    with pytest.warns(UserWarning, match=name):
        overriding(pair(), **{name: 1}).validate()


@pytest.mark.parametrize(
    "config", [brief(DQNConfig(), "CartPole-v1"), squad()], ids=["DQN", "QMIX"]
)
def test_adam_epsilon_reaches_every_optimizer(config):
    with trained(config.training(adam_epsilon=1e-3)) as (algo, _):
        optimizers = algo.learner_group._learner._named_optimizers.values()
        assert {group["eps"] for own in optimizers for group in own.param_groups} == {1e-3}


def test_a_seeded_run_does_not_depend_on_the_order_of_a_set():
    """Another process, with another PYTHONHASHSEED, walks a set of strings in another order."""

    def weights(order):
        class Walked(set):
            def __iter__(self):
                return iter(order)

        with trained(pair().multi_agent(policies=Walked(order))) as (algo, _):
            return algo.learner_group.get_weights()

    np.testing.assert_equal(weights(["p0", "p1"]), weights(["p1", "p0"]))


def flattened(config, multi_agent=False):
    return config.env_runners(
        env_to_module_connector=lambda *_: FlattenObservations(multi_agent=multi_agent)
    )


def filtered(config):
    return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())


class BoxMask(Strict):
    observation_space = spaces.Dict(
        dict(Strict.observation_space) | {"action_mask": spaces.Box(0, 1, (4,))}
    )


NEAR_1000 = {
    "obs": np.full((2, 4), 1e3),
    "actions": [0, 1],
    "rewards": [0, 0],
    "terminateds": [0, 1],
}


def pair(kind=DQNConfig):
    return two_policies(brief(kind(), Counting))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: flattened(brief(DQNConfig(), Strict)), "FlattenObservations.*'action_mask'"),
        (lambda: flattened(brief(SACConfig(), Strict)), "FlattenObservations.*'action_mask'"),
        (lambda: filtered(brief(DQNConfig(), BoxMask)), "MeanStdFilter.*'action_mask'"),
        (lambda: flattened(squad(members=["obs", "state"]), True), "FlattenObservations.*'state'"),
        (
            lambda: filtered(brief(DQNConfig(), "CartPole-v1", demonstrations=NEAR_1000)),
            "MeanStdFilter.*demonstrations",
        ),
        (lambda: overriding(pair(), train_batch_size_per_learner=8), "'p1' cannot override"),
        (lambda: overriding(pair(), replay_buffer_config={}), "'p1' cannot override"),
        (lambda: overriding(pair(), gamma=2), "gamma must be"),
        (lambda: overriding(pair(ApexDQNConfig), epsilon=0.1), "cannot override"),
        (lambda: overriding(squad(separate=True), gamma=0.5), "cannot override"),
        (lambda: noting(SACConfig(), actions=spaces.Box(0, np.inf, (1,))), "only some bounds"),
        (
            lambda: brief(
                DQNConfig(), "CartPole-v1", demonstrations=NEAR_1000 | {"actions": [1, 2]}
            ),
            r"values of the module's space Discrete\(2\)",
        ),
        (lambda: pair().training(tau=5), "tau must be"),
        (lambda: pair().training(num_atoms=3, v_min=2, v_max=2), "v_min must be"),
        (lambda: pair().learners(num_aggregator_actors_per_learner=1), "aggregator"),
        (lambda: noting(SACConfig()).training(initial_alpha=0), "initial_alpha"),
        (lambda: noting(SACConfig()).rl_module(model_config={"use_lstm": True}), "use_lstm"),
    ],
)
def test_what_would_silently_go_wrong_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        config().build_algo()


@pytest.mark.parametrize(
    ("runners", "intensity"), [(0, 16), (0, 0.7), pytest.param(1, 16, marks=pytest.mark.slow)]
)
def test_training_intensity_is_the_steps_trained_for_each_one_sampled(runners, intensity):
    config = noting(DQNConfig()).training(training_intensity=intensity)
    with trained(config.env_runners(num_env_runners=runners), 5) as (_, result):
        steps = result["learners"]["__all_modules__"]["num_env_steps_trained_lifetime"]
    assert 0 < steps - intensity * (150 - 20) <= 32


def test_epsilon_follows_its_schedule_within_an_iteration():
    clocks = []

    class Watching(DQNModule):
        def _forward_exploration(self, batch, t):
            clocks.append(t)
            return super()._forward_exploration(batch, t)

    with trained(noting(DQNConfig()).rl_module(rl_module_spec=RLModuleSpec(Watching))):
        assert sorted(set(clocks)) == list(range(30))


@pytest.mark.parametrize("kind", [DQNConfig, SACConfig])
def test_an_update_with_nan_is_skipped_if_the_config_says_so(kind):
    config = noting(kind(), reward=math.nan).framework(torch_skip_nan_gradients=True)
    algo = config.build_algo()
    before = algo.learner_group.get_weights()[P]
    assert algo.train()["learners"]["__all_modules__"]["num_env_steps_trained"] > 0
    for name, weights in algo.learner_group.get_weights()[P].items():
        np.testing.assert_allclose(weights, before[name], rtol=1e-5)
    assert not algo.learner_group._learner.get_optimizers_for_module(P)[0][1].state
    algo.stop()


def team_of_two():
    config = noting(QMIXConfig(), 2, actions=spaces.Discrete(3, start=-1))
    return config.multi_agent(policies={"all"}, policy_mapping_fn=shared)


@pytest.mark.parametrize(
    "config",
    [
        lambda: noting(DQNConfig(), actions=spaces.Discrete(3, start=-1)),
        lambda: noting(SACConfig(), actions=spaces.Discrete(3, start=-1)),
        team_of_two,
    ],
    ids=["dqn", "sac", "qmix"],
)
def test_actions_may_start_at_another_number(config):
    with trained(config()) as (algo, _):
        assert (
            set(Notes.taken) == set(algo.local_replay_buffer.to_pandas()["actions"]) == {-1, 0, 1}
        )


class PaysAction(Notes):
    def step(self, action):
        return np.ones(1, np.float32), float(action), True, False, {}


@pytest.mark.parametrize(
    "config",
    [lambda: noting(DQNConfig()), pytest.param(small, marks=pytest.mark.slow)],
    ids=["dqn", "apex"],
)
def test_the_value_that_is_learned_is_that_of_the_action_taken(config):
    config = config().environment(PaysAction, env_config={"actions": spaces.Discrete(3, start=4)})
    config.training(lr=0.05, training_intensity=32, td_error_loss_fn="mse")
    with trained(config, 3) as (algo, _):
        values = algo.get_module().compute_q_values({"obs": torch.ones(1, 1)})["qf_preds"]
    assert values[0].tolist() == pytest.approx([4, 5, 6], abs=0.3)


def test_dqn_names_actions_that_it_cannot_take():
    with pytest.raises(ValueError, match="DQN needs Discrete actions, not Box"):
        brief(DQNConfig(), "Pendulum-v1").build_algo()


def test_an_observation_that_sac_cannot_act_on_is_named():
    class Breaks(Notes):
        def step(self, action):
            seen, *rest = super().step(action)
            return seen * (np.nan if self.left == 3 else 1), *rest

    config = brief(SACConfig(), Breaks).environment(env_config={"actions": spaces.Box(-1, 1, (1,))})
    with (
        pytest.raises(ValueError, match="after 3 steps of its episode is not finite"),
        trained(config),
    ):
        pass
