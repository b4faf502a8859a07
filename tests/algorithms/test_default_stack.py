import copy

import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.algorithms import dqn, sac
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole, MultiAgentPendulum
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers
from rllib_mabuffers import (
    DQNConfig,
    MultiAgentEpisodeReplayBuffer,
    MultiAgentPrioritizedEpisodeReplayBuffer,
    SACConfig,
)
from rllib_mabuffers.compat.learners import take_td_errors

from ..episodes.helpers import table
from .helpers import Counting, EchoLearner, Turns, brief, oldest_rewards, trained, two_policies

pytestmark = pytest.mark.usefixtures("ray_running")

PRIORITIZED = MultiAgentPrioritizedEpisodeReplayBuffer
DOTTED = "rllib_mabuffers.MultiAgentPrioritizedEpisodeReplayBuffer"
LSTM = DefaultModelConfig(use_lstm=True, max_seq_len=5, lstm_cell_size=8, fcnet_hiddens=[8])


def tqc_config():
    reason = "this release of RLlib has no TQC"
    return pytest.importorskip("ray.rllib.algorithms.tqc.tqc", reason=reason).TQCConfig()


@pytest.mark.parametrize(
    ("config", "env", "kind"),
    [
        (dqn.DQNConfig, "CartPole-v1", DOTTED),
        (sac.SACConfig, "Pendulum-v1", PRIORITIZED),
        (tqc_config, "Pendulum-v1", PRIORITIZED),
        (SACConfig, "Pendulum-v1", DOTTED),
        (DQNConfig, "CartPole-v1", "PrioritizedEpisodeReplayBuffer"),
    ],
)
def test_single_agent_training(config, env, kind, tmp_path):
    with trained(brief(config(), env, type=kind, capacity="1e3")) as (algo, result):
        buffer = algo.local_replay_buffer
        assert type(buffer) is PRIORITIZED
        assert len(set(buffer.priorities())) > 10
        assert result["replay_buffer"]["num_env_steps_added"] == len(buffer) == 30
        algo.save(str(tmp_path))


@pytest.mark.parametrize(
    "kind", [rllib.EpisodeReplayBuffer, "ray.rllib.utils.replay_buffers.EpisodeReplayBuffer"]
)
def test_rllibs_own_buffer_can_still_be_asked_for(kind):
    with trained(brief(SACConfig(), "Pendulum-v1", type=kind)) as (algo, _):
        assert type(algo.local_replay_buffer) is rllib.EpisodeReplayBuffer
        assert algo.local_replay_buffer.get_sampled_timesteps() > 0


@pytest.mark.parametrize(
    ("config", "learners", "mode"),
    [
        (dqn.DQNConfig, 0, "independent"),
        (dqn.DQNConfig, 0, "synchronized"),
        pytest.param(dqn.DQNConfig, 2, "independent", marks=pytest.mark.slow),
        (DQNConfig, 0, "independent"),
        (DQNConfig, 2, "synchronized"),
    ],
)
def test_every_error_lands_on_its_own_row(config, learners, mode):
    config = two_policies(brief(config(), Counting, type=DOTTED, eps=0, replay_mode=mode))
    config.learners(num_learners=learners).training(learner_class=EchoLearner)
    with trained(config.training(replay_buffer_config={"alpha": 0})) as (algo, result):
        # Every row of both modules counts, as it does in RLlib's DQN.
        counts = result["learners"]["__all_modules__"]
        assert counts["num_env_steps_trained"] == 11 * 2 * 32 * max(1, learners)
        for policy in ("p0", "p1"):
            buffer = algo.local_replay_buffer
            np.testing.assert_array_equal(
                buffer.priorities(policy)[:20], oldest_rewards(buffer, policy)
            )


def test_a_turn_based_game_gives_each_player_the_rewards_that_it_earned():
    with trained(two_policies(brief(DQNConfig(), Turns))) as (algo, _):
        buffer = algo.local_replay_buffer
    columns = ("obs", "new_obs", "rewards", "terminateds")
    found = {}
    for policy in ("p0", "p1"):
        batch = buffer.sample_batch(20_000, beta=0, replay_mode="synchronized")[policy]
        found[policy] = set(zip(*(batch[name].ravel().tolist() for name in columns), strict=True))
    assert found["p0"] == {(0, 2, 11, False), (2, 4, 11, False), (4, 6, 11, True)}
    assert found["p1"] == {(1, 3, 11, False), (3, 5, 11, False), (5, 6, 1, True)}
    assert max(table(buffer, "n_step", module="p0", n_step=9)) == (3,)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (dqn.DQNConfig, PRIORITIZED),
        (DQNConfig, PRIORITIZED),
        (DQNConfig, MultiAgentEpisodeReplayBuffer),
    ],
)
def test_recurrent_modules_train_with_burn_in(config, kind):
    config = two_policies(brief(config(), MultiAgentCartPole, type=kind, capacity=25))
    config.environment(env_config={"num_agents": 2}).rl_module(model_config=LSTM)
    with trained(config.training(burn_in_len=2)) as (algo, result):
        assert np.isfinite(result["learners"]["p1"]["total_loss"])
        assert (len(set(algo.local_replay_buffer.priorities("p1"))) > 3) == (kind is PRIORITIZED)


@pytest.mark.parametrize(
    ("config", "env"), [(DQNConfig, MultiAgentCartPole), (SACConfig, MultiAgentPendulum)]
)
def test_columns_and_episodes_give_the_learner_the_same(config, env):
    config = two_policies(brief(config(), env)).environment(env_config={"num_agents": 2})
    with trained(config) as (algo, _):
        learner, buffer = algo.learner_group._learner, algo.local_replay_buffer
        twin = copy.deepcopy(buffer)
        episodes, batch = buffer.sample(32, n_step=(1, 3)), twin.sample_batch(32, n_step=(1, 3))
        outcomes = []
        for data in ({"episodes": episodes}, {"batch": batch}):
            tensors = learner._make_batch_if_necessary(TrainingData(**copy.deepcopy(data)))
            torch.manual_seed(0)
            with torch.no_grad():
                outputs = learner.module.forward_train(tensors.policy_batches)
                losses = learner.compute_losses(fwd_out=outputs, batch=tensors.policy_batches)
            outcomes.append((tensors, take_td_errors([learner.metrics.reduce()]), losses))
    (tensors, errors, losses), (columnar, columnar_errors, columnar_losses) = outcomes
    for policy in ("p0", "p1"):
        assert set(columnar[policy]) - set(tensors[policy]) == {"batch_indexes"}
        for name, tensor in tensors[policy].items():
            torch.testing.assert_close(columnar[policy][name], tensor, rtol=0, atol=0)
        np.testing.assert_array_equal(errors[policy], columnar_errors[policy])
        assert losses[policy] == columnar_losses[policy]


class DoubledRewards(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.set_rewards(new_data=2 * episode.get_rewards(0), at_indices=0)
        return batch


def test_a_custom_learner_connector_gets_episodes():
    config = two_policies(brief(DQNConfig(), Counting, eps=0, alpha=0))
    config.training(learner_class=EchoLearner)
    with trained(config.training(learner_connector=lambda *_: DoubledRewards())) as (algo, _):
        buffer = algo.local_replay_buffer
        np.testing.assert_array_equal(
            buffer.priorities("p0")[:20], 2 * oldest_rewards(buffer, "p0")
        )


def test_replay_figures_are_in_the_results():
    with trained(two_policies(brief(DQNConfig(), Counting, capacity=60))) as (_, result):
        figures = result["replay_buffer"]["policies"]["p1"]
    assert (figures["fill"], figures["dropped_updates"]) == (0.5, 0)
    assert figures["bytes"] > 0 < figures["mean_sample_age"] < 30
    assert figures["priority_min"] < figures["priority_mean"] < figures["priority_max"]


def test_checkpoints_and_states_keep_the_buffer(tmp_path):
    config = two_policies(brief(DQNConfig(), Counting)).training(store_buffer_in_checkpoints=True)
    with trained(config) as (algo, _):
        algo.save_to_path(tmp_path)
        state, expected = algo.get_state(), algo.local_replay_buffer.get_state()
        algo.train()
        algo.set_state(state)
        assert algo.local_replay_buffer.get_state() == expected
    assert rllib_mabuffers.load(tmp_path / "replay_buffer.zip").get_state() == expected
    restored = Algorithm.from_checkpoint(str(tmp_path))
    assert restored.local_replay_buffer.get_state() == expected
    assert restored.train()["replay_buffer"]["num_env_steps_stored"] > 30
    restored.stop()


def test_a_checkpoint_of_a_given_state_outdates_the_snapshot(tmp_path):
    config = brief(DQNConfig(), "CartPole-v1").training(store_buffer_in_checkpoints=True)
    with trained(config) as (algo, _):
        algo.save_to_path(tmp_path)
        algo.train()
        algo.save_to_path(tmp_path, state=algo.get_state())
        algo.restore_from_path(tmp_path)
        assert len(algo.local_replay_buffer) == 60


def test_training_goes_on_after_a_module_is_removed():
    with trained(two_policies(brief(DQNConfig(), Counting))) as (algo, _):
        algo.remove_module("p1", new_agent_to_module_mapping_fn=lambda *_, **__: "p0")
        algo.env_runner._needs_initial_reset = True
        before = algo.local_replay_buffer.get_sampled_timesteps("p1")
        algo.train()
        assert algo.local_replay_buffer.get_sampled_timesteps("p1") == before > 0


@pytest.mark.slow
def test_tune_restores_a_failed_trial_with_its_buffer(tmp_path):
    flag = tmp_path / "failed"

    def fail_once(*, algorithm, **_):
        if algorithm.iteration == 2 and not flag.exists():
            flag.touch()
            raise RuntimeError("on purpose")

    rllib_mabuffers.register()
    config = brief(DQNConfig(), "CartPole-v1", capacity=300).callbacks(on_train_result=fail_once)
    run = tune.RunConfig(
        name="run",
        storage_path=str(tmp_path),
        stop={"training_iteration": 3},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        verbose=0,
    )
    config.training(store_buffer_in_checkpoints=True)
    assert tune.Tuner("mabuffers/DQN", param_space=config, run_config=run).fit().errors
    (result,) = tune.Tuner.restore(
        str(tmp_path / "run"), "mabuffers/DQN", resume_errored=True
    ).fit()
    assert result.metrics["replay_buffer"]["policies"]["default_policy"]["fill"] == 90 / 300
    events = b"".join(file.read_bytes() for file in tmp_path.rglob("events.out.tfevents.*"))
    assert b"replay_buffer/policies/default_policy/priority_max" in events


@pytest.mark.parametrize("name", ["DQNConfig", "SACConfig", "ApexDQNConfig", "QMIXConfig"])
@pytest.mark.parametrize("kind", [None, 5, tune.grid_search([DOTTED])])
def test_a_type_that_is_neither_class_nor_name_is_refused_at_validation(name, kind):
    config = getattr(rllib_mabuffers, name)().environment("CartPole-v1")
    config.training(replay_buffer_config={"type": kind})
    with pytest.raises(ValueError, match="type must be a class or its name"):
        config.validate()


def test_settings_replace_each_other_whatever_their_spelling():
    config = DQNConfig().training(
        replay_buffer_config={"type": DOTTED, "prioritized_replay_alpha": 0.1}
    )
    assert config.replay_buffer_config == {
        "type": PRIORITIZED,
        "capacity": 50000,
        "beta": 0.4,
        "prioritized_replay_alpha": 0.1,
    }
    with pytest.raises(ValueError, match="'Prioritised' names no class"):
        config.training(replay_buffer_config={"type": "Prioritised"})
    with pytest.raises(ValueError, match="old API stack"):
        brief(config, "CartPole-v1", type="MultiAgentReplayBuffer").validate()
