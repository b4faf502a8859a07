"""R2D2's settings, its runners' priorities and states, and whole runs."""

import math
import os
import signal

import numpy as np
import pytest
import ray
import torch
import tree
from ray import tune
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from scipy.optimize import brentq

import rllib_mabuffers
from benchmarks.common.apex import steps
from rllib_mabuffers import (
    DQNConfig,
    PrioritizedEpisodeReplayBuffer,
    QMIXConfig,
    R2D2Config,
)

from ..algorithms.helpers import Strict, Turns, brief, trained
from ..algorithms.test_losses import h
from .helpers import recurrent, small, train_until, two_agents
from .test_parts import runner


def test_the_defaults_are_the_papers():
    config = R2D2Config().environment("CartPole-v1")
    config.validate()
    model, replay = config.model_config, config.replay_buffer_config
    assert (model["use_lstm"], model["max_seq_len"], config.burn_in_len) == (True, 120, 40)
    assert (config.n_step, config.gamma, config.value_rescaling) == (5, 0.997, True)
    assert (replay["prioritized_replay_alpha"], replay["prioritized_replay_beta"]) == (0.9, 0.6)
    assert (config.lr, config.adam_epsilon, config.total_train_batch_size) == (1e-4, 1e-3, 64 * 80)
    assert config.target_network_update_freq == 2500 * config.total_train_batch_size
    assert R2D2Config().update_from_dict(config.to_dict()).to_dict() == config.to_dict()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: R2D2Config().training(num_atoms=51), "with value_rescaling, num_atoms must be 1"),
        (lambda: DQNConfig().training(value_rescaling="perhaps"), "value_rescaling"),
        (lambda: QMIXConfig().training(value_rescaling=True), "normalize_values"),
    ],
)
def test_what_cannot_be_rescaled_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        config().environment("CartPole-v1").validate()


@pytest.mark.usefixtures("ray_running")
def test_a_run_that_could_not_learn_to_remember_is_refused():
    with pytest.raises(ValueError, match="DefaultModelConfig replaces"):
        recurrent().rl_module(model_config=DefaultModelConfig(lstm_cell_size=4)).build_algo()
    with pytest.raises(ValueError, match="Use R2D2Config"):
        recurrent(type="MultiAgentPrioritizedReplayBuffer").build_algo()
    with pytest.raises(ValueError, match="must hold max_seq_len=6 steps"):
        recurrent(capacity=5).build_algo()


def test_inputs_that_the_default_module_lacks_give_a_warning():
    with pytest.warns(UserWarning, match="ignores lstm_use_prev_reward"):
        recurrent().rl_module(model_config={"lstm_use_prev_reward": True}).validate()


def stepped(module, episode):
    """The Q-values at each observation and the states after it, one step at a time."""
    state = tree.map_structure(lambda own: own[None], module.get_initial_state())
    for seen in episode.get_observations():
        inputs = {"obs": tree.map_structure(lambda own: torch.as_tensor(own)[None], seen)}
        if state:
            inputs = {
                "obs": tree.map_structure(lambda own: own[None], inputs["obs"]),
                "state_in": state,
            }
        out = module.compute_q_values(inputs)
        state = out.get("state_out")
        yield out["qf_preds"].ravel().tolist(), state


def plain_errors(values, episode, start, stop):
    """The errors of the steps `start` to `stop`, with 3-step returns that end there."""
    rewards, actions = episode.get_rewards(), episode.get_actions()
    for t in range(start, stop):
        end = min(t + 3, stop)
        total = sum(0.9**k * reward for k, reward in enumerate(rewards[t:end]))
        if not (episode.is_terminated and end == len(episode)):
            total += 0.9 ** (end - t) * brentq(lambda x, y: h(x) - y, -1e6, 1e6, max(values[end]))
        yield abs(h(total) - values[t][actions[t]])


def turns(config):
    return config.environment(Turns).multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}"
    )


ENVS = {
    "one agent": lambda config: config.environment(env_config={"max_episode_steps": 11}),
    "two agents": two_agents,
    "masks": lambda config: config.environment(Strict),
    "turns": turns,
    "RLlib's loop": lambda config: config.callbacks(on_episode_step=lambda **_: None),
}


@pytest.mark.parametrize("use_lstm", [True, False])
@pytest.mark.parametrize("env", ENVS)
def test_a_runner_stores_its_states_and_its_errors_as_priorities(env, use_lstm):
    config = ENVS[env](recurrent()).training(n_step=3, gamma=0.9)
    config.rl_module(model_config=config.model_config | {"use_lstm": use_lstm})
    one = runner(config.env_runners(rollout_fragment_length=4).for_its_env(), 0)
    buffer, fed = PrioritizedEpisodeReplayBuffer(), []
    for _ in range(12):
        one.feed(buffer)
        fed.append(buffer.get_added_agent_timesteps())
    frame = buffer.to_pandas()
    frame["feed"] = np.searchsorted(fed, range(len(frame)), "right")
    by_episode = [rows for _, rows in frame.groupby("eps_id")]
    for whole, held in zip(buffer.iter_episodes(), by_episode, strict=True):
        for agent, episode in getattr(whole, "agent_episodes", {None: whole}).items():
            module = one.module if agent is None else one.module[episode.module_id]
            values, states = zip(*stepped(module, episode), strict=True)
            rows = held if agent is None else held[held["agent_id"] == agent]
            for _, piece in rows.groupby("feed"):
                errors = list(plain_errors(values, episode, piece["t"].min(), piece["t"].max() + 1))
                if use_lstm:
                    errors = [0.9 * max(errors) + 0.1 * math.fsum(errors) / len(errors)] * len(
                        errors
                    )
                assert piece["priority"].tolist() == pytest.approx(errors, abs=1e-5)
            for t in range(len(episode)) if use_lstm else ():
                stored = episode.get_extra_model_outputs("state_out", t)
                assert stored["c"] == pytest.approx(states[t]["c"][0].detach().numpy(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize(
    "config",
    [
        lambda: recurrent().environment(Strict),
        lambda: turns(recurrent(type="EpisodeReplayBuffer", replay_mode="synchronized")),
        lambda: small(type="PrioritizedEpisodeReplayBuffer"),
    ],
    ids=["masks", "uniform turns", "Ape-X on episodes"],
)
def test_training_keeps_its_intensity(config):
    with trained(config().training(training_intensity=2), 4) as (_, result):
        sampled, learnt = steps(result)
        assert -64 <= 2 * (sampled - 100) - learnt <= 3 * 32 + 2 * 2 * 20
        figures = [own for name, own in result["learners"].items() if "qf_loss" in own]
        assert figures
        assert all(own["priority_max"] > 0 for own in result["replay_buffer"]["policies"].values())
        assert all(np.isfinite(own["qf_loss"]) for own in figures)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_running")
def test_a_run_outlives_a_runner_and_a_shard_and_resumes_on_other_shards(tmp_path):
    config = two_agents(recurrent(runners=1, shards=2)).training(store_buffer_in_checkpoints=True)
    first = config.build_algo()
    replay = first.local_replay_buffer

    def goes_on(condition):
        before = steps(train_until(first, condition))
        return train_until(first, lambda result: steps(result)[1] >= before[1] + 200)

    goes_on(lambda result: steps(result)[1])
    (pid,) = first.env_runner_group.foreach_env_runner(
        lambda _: os.getpid(), local_env_runner=False
    )
    os.kill(pid, signal.SIGKILL)
    os.kill(ray.get(replay.shards[0].__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
    result = goes_on(
        lambda result: (
            result["fault_tolerance"]["num_remote_worker_restarts"]
            and result["replay_buffer"]["shard_restarts"]
            and replay.stats().get("shard_0", {}).get("fill")
        )
    )
    assert result["replay_buffer"]["lost_items"] > 0
    first.save_to_path(tmp_path)
    saved = rllib_mabuffers.load(tmp_path, allow_pickle=True, num_shards=1)
    first.stop()

    config = config.copy(copy_frozen=False).env_runners(num_env_runners=0)
    second = config.training(optimizer={"num_replay_buffer_shards": 1}).build_algo()
    second.restore_from_path(tmp_path)
    replay = second.local_replay_buffer
    assert len(replay) == len(saved) >= result["replay_buffer"]["num_entries"]
    saved.close()
    rows = replay.sample_batch(50_000)["p0"]
    replay.update_priorities({"p0": (rows["batch_indexes"], np.full(50_000, 1e6))})
    before = replay.stats(debug=True)["shard_0"]["policy_p0"]
    assert steps(second.train())[1] > steps(result)[1]  # It does not wait for the shards to fill.
    second._prefetcher.drain()  # The learner's errors then have replaced some of those.
    after = replay.stats(debug=True)["shard_0"]["policy_p0"]
    totals = [own["priority_mean"] * own["num_entries"] for own in (before, after)]
    assert totals[1] < totals[0] - 30e6
    second.stop()


@pytest.mark.slow
@pytest.mark.usefixtures("ray_running")
def test_tune_knows_the_name(tmp_path):
    rllib_mabuffers.register()
    settings = {"env": "CartPole-v1", "num_env_runners": 0, "train_batch_size": 240}
    settings |= {"optimizer": {"num_replay_buffer_shards": 1}}
    settings |= {"num_steps_sampled_before_learning_starts": 300}
    run = tune.RunConfig(stop={"training_iteration": 1}, storage_path=str(tmp_path), verbose=0)
    (result,) = tune.Tuner("R2D2", param_space=settings, run_config=run).fit()
    assert steps(result.metrics)[1] > 0
    assert result.metrics["config"]["burn_in_len"] == 40


@pytest.mark.usefixtures("ray_running")
def test_weights_are_not_restored_onto_another_scale(tmp_path):
    config = brief(DQNConfig(), "CartPole-v1")
    with trained(config.copy().training(value_rescaling=True)) as (algo, _):
        algo.save_to_path(tmp_path)
    with trained(config) as (algo, _), pytest.raises(ValueError, match="value_rescaling=True"):
        algo.restore_from_path(tmp_path)
