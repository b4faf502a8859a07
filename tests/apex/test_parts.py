"""Ape-X's config, runners and transitions, in this process."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_mabuffers import (
    ApexDQNConfig,
    MultiAgentPrioritizedReplayBuffer,
    PrioritizedEpisodeReplayBuffer,
)
from rllib_mabuffers.algorithms.apex_transitions import ApexTransitions
from rllib_mabuffers.algorithms.pace import Pace
from rllib_mabuffers.compat.chunks import read_chunks
from rllib_mabuffers.compat.modules import StoredModules
from tests.apex.helpers import small, two_agents
from tests.batches.helpers import P
from tests.episodes.helpers import chunk


def runner(config, index):
    config.validate()
    return config.env_runner_cls(config=config, worker_index=index)


class Transitions(ApexTransitions):
    def __init__(self, n_step, gamma):
        super().__init__(lambda _: (n_step, gamma))

    def of(self, episodes):
        return super().of(read_chunks(episodes, StoredModules()))


def test_the_defaults_are_those_of_ray_2_8():
    config = ApexDQNConfig()
    assert config.optimizer == {"num_replay_buffer_shards": 4, "max_weight_sync_delay": 400}
    assert (config.n_step, config.total_train_batch_size, config.training_intensity) == (3, 512, 1)
    assert config.rollout_fragment_length == 50
    assert config.target_network_update_freq == 500_000
    assert config.num_steps_sampled_before_learning_starts == 50_000
    assert config.replay_buffer_config["capacity"] == 2_000_000


@pytest.mark.parametrize(
    "kind", ["MultiAgentPrioritizedReplayBuffer", MultiAgentPrioritizedReplayBuffer]
)
def test_an_old_dict_keeps_the_defaults_that_it_leaves_out(kind):
    old = {
        "env": "CartPole-v1",
        "num_workers": 5,
        "optimizer": {"num_replay_buffer_shards": "2", "debug": False},
        "replay_buffer_config": {"type": kind, "alpha": 0.5},
    }
    config = ApexDQNConfig().update_from_dict(old)
    config.validate()
    assert (config.num_env_runners, config.num_shards, config.max_weight_sync_delay) == (5, 2, 400)
    assert config.replay_buffer_config["capacity"] == 2_000_000
    assert config.replay_buffer_config["type"] is kind
    assert config.prioritizes_on_runners


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"replay_buffer_config": {"replay_mode": "lockstep"}}, "single transitions"),
        ({"replay_buffer_config": {"type": "GameReplay"}}, "must be one of"),
        ({"optimizer": {"num_replay_buffer_shards": 0}}, "num_replay_buffer_shards"),
        ({"n_step": (1, 3)}, "n_step"),
        ({"training_intensity": -1}, "training_intensity"),
        ({"_learner_connector": lambda *_: []}, "learner connector"),
        ({"enable_rl_module_and_learner": False}, "default API stack"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        small().update_from_dict(changes).validate()


def test_each_runner_explores_at_its_own_rate_and_the_last_third_reports_returns():
    for i in range(6):
        one = runner(small(runners=6).env_runners(rollout_fragment_length=200), i + 1)
        epsilon = one.module.epsilon_schedule.get_current_value()
        assert epsilon == pytest.approx(0.4 ** (1 + 7 * i / 5))
        batch = {"obs": torch.zeros(20_000, 4)}
        best = one.module.forward_inference(batch)["actions"]
        other = (one.module.forward_exploration(batch, t=0)["actions"] != best).float().mean()
        assert other == pytest.approx(epsilon / 2, abs=0.01)
        report = one.feed(MultiAgentPrioritizedReplayBuffer())
        assert report.steps == 200
        assert ("episode_return_mean" in report.metrics) == (i >= 4)


def test_a_runner_class_of_the_users_is_extended():
    class Mine(SingleAgentEnvRunner):
        pass

    one = runner(small().env_runners(env_runner_cls=Mine), 0)
    assert isinstance(one, Mine)
    assert one.feed().metrics is None  # As after a restart: it asks for the replay.
    assert one.feed(MultiAgentPrioritizedReplayBuffer()).steps == 20


@pytest.mark.parametrize("on", [True, False])
def test_new_transitions_have_the_runners_td_errors_as_priorities(on):
    one = runner(two_agents(small(worker_side_prioritization=on)), 0)
    buffer = MultiAgentPrioritizedReplayBuffer()
    one.feed(buffer)
    for policy_id in ("p0", "p1"):
        rows, module = buffer.sample(50)[policy_id], one.module[policy_id]
        now, later = (
            module.compute_q_values({"obs": torch.tensor(rows[name])})["qf_preds"].detach().numpy()
            for name in ("obs", "new_obs")
        )
        target = rows["rewards"] + ~rows["terminateds"] * 0.99 ** rows["n_step"] * later.max(1)
        expected = abs(target - now[range(50), rows["actions"]]) if on else np.ones(50)
        held = buffer.priorities(policy_id)[rows["batch_indexes"]]
        assert held == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("clip", "reward"), [(None, 7), (True, 1), (2.5, 2.5)])
@pytest.mark.parametrize(
    "kind", [MultiAgentPrioritizedReplayBuffer, PrioritizedEpisodeReplayBuffer]
)
def test_rewards_are_clipped(clip, reward, kind):
    def sevens():
        return TransformReward(gym.make("CartPole-v1"), lambda _: 7.0)

    config, buffer = small(type=kind).environment(sevens, clip_rewards=clip), kind()
    runner(config.training(n_step=1), 0).feed(buffer)
    assert set(buffer.to_pandas()["rewards"]) == {reward}


def test_a_refusal_goes_to_the_driver():
    report = runner(small(), 0).feed(MultiAgentPrioritizedReplayBuffer(10**14))
    assert "Lower capacity" in str(report.refusal)


@pytest.mark.parametrize("chunk_length", [1, 2, 4, 7])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_returns_span_chunks_but_not_episodes(chunk_length, end):
    transitions, found = Transitions(3, 0.5), []
    episode = SingleAgentEpisode(observations=[{"t": 0}])
    for t in range(1, 8):
        episode.add_env_step({"t": t}, action=t, reward=2.0**t, **{end: t == 7})
        if t % chunk_length == 0 or t == 7:
            following = None if t == 7 else episode.cut(len_lookback_buffer=1)
            found += transitions.of([episode.to_numpy()]).values()
            episode = following

    def column(name):
        return np.concatenate([r[name]["t"] if "obs" in name else r[name] for r in found]).tolist()

    assert column("obs") == [0, 1, 2, 3, 4, 5, 6]
    assert column("actions") == [1, 2, 3, 4, 5, 6, 7]
    assert column("new_obs") == [3, 4, 5, 6, 7, 7, 7]
    assert column("n_step") == [3, 3, 3, 3, 3, 2, 1]
    assert column("rewards") == [6, 12, 24, 48, 96, 128, 128]
    assert column("terminateds") == [False] * 4 + [end == "terminated"] * 3


def test_agents_that_take_turns_keep_their_own_steps():
    transitions, rows = Transitions(2, 1.0), []
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: P)
    episode.add_env_reset(observations={0: 0})
    for t in range(1, 7):
        episode.add_env_step(
            observations={0: t, 1: t} if t == 6 else {t % 2: t},
            actions={(t - 1) % 2: t},
            rewards={(t - 1) % 2: t},
            terminateds={"__all__": t == 6},
        )
        following = None if t == 6 else episode.cut(len_lookback_buffer=1)
        for found in transitions.of([episode]).values():
            names = ("obs", "new_obs", "rewards", "terminateds")
            rows += zip(*(found[name].tolist() for name in names), strict=True)
        episode = following
    assert sorted(rows) == [
        (0, 4, 4, False), (1, 5, 6, False), (2, 6, 8, True),
        (3, 6, 10, True), (4, 6, 5, True), (5, 6, 6, True),
    ]  # fmt: skip


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_an_ending_that_arrives_without_a_step_is_kept(n_step, end):
    transitions = Transitions(n_step, 1.0)
    found = [transitions.of([part]).get(P) for part in (chunk(0, 3), chunk(3, 3, end=end))]
    ended = np.concatenate([rows["terminateds"] for rows in found if rows]).tolist()
    assert ended == [False] * (3 - n_step) + [end == "terminated"] * n_step


def test_a_game_that_ends_without_a_step_of_an_agents_terminates_its_last():
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: agent)
    episode.add_env_reset(observations={"a": 0, "b": 0})
    acted = {"a": 0, "b": 0}
    episode.add_env_step({"a": 1, "b": 1}, acted, acted)
    rest, transitions = episode.cut(1), Transitions(1, 1.0)
    rest.add_env_step({"a": 2}, acted, acted, terminateds={"__all__": True})
    assert transitions.of([episode]) == {}
    found = transitions.of([rest])
    assert [found[agent]["terminateds"].tolist() for agent in "ab"] == [[False, True], [True]]


def test_steps_of_an_episode_that_is_given_up_are_kept():
    transitions = Transitions(3, 1.0)
    given_up = SingleAgentEpisode(
        observations=[0, 1, 2], actions=[0, 0], rewards=[5, 7], len_lookback_buffer=0
    )
    assert transitions.of([given_up]) == {}
    rows = transitions.of([])[P]
    assert rows["rewards"].tolist() == [12, 7]
    assert not rows["terminateds"].any()


@pytest.mark.parametrize(("sampled_a_turn", "trained_a_turn"), [(1, 500), (500, 1)])
def test_the_pace_holds_back_whichever_side_is_faster(sampled_a_turn, trained_a_turn):
    pace, sampled, trained = Pace(start=100, intensity=4, slack=600), 0, 0
    for _ in range(20_000):
        if pace.may_sample:
            pace.count_sampled(sampled_a_turn)
            sampled += sampled_a_turn
        if pace.may_train:
            pace.count_trained(trained_a_turn)
            trained += trained_a_turn
        assert pace.may_sample or pace.may_train
        assert -500 <= 4 * max(0, sampled - 100) - trained <= 600 + 4 * 500
    assert trained >= 19_000


def test_targets_follow_trained_steps_and_learning_rates_sampled_steps():
    config = small().training(lr=[[0, 1.0], [100, 0.0]])
    one = runner(config, 0)
    learner = config.build_learner_group(spaces=one.get_spaces())._learner
    for sampled, trained, updates in [(10, 320, 1), (50, 639, 1), (51, 640, 2)]:
        clocks = {
            "num_env_steps_sampled_lifetime": sampled,
            "num_env_steps_trained_lifetime": trained,
        }
        learner.after_gradient_based_update(timesteps=clocks)
        assert learner.metrics.peek((P, "num_target_updates")) == updates
        assert learner.get_optimizer().param_groups[0]["lr"] == pytest.approx(1 - sampled / 100)
