"""With hindsight, `reward_fn` gets the infos that the env gave after each step."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rllib_mabuffers import EpisodeReplayBuffer, StepReplay, load

from .helpers import held, play, started


def seen(t):
    return dict.fromkeys(["achieved_goal", "desired_goal"], np.float32(t))


class Walk(gym.Env):
    """Its infos say where it is. Only odd places have a `toll`."""

    box = gym.spaces.Box(0, 99, (), np.float32)
    observation_space = gym.spaces.Dict(achieved_goal=box, desired_goal=box)
    action_space = gym.spaces.Discrete(2)

    def reset(self, **_):
        self.place = 0
        return seen(0), {"where": {"place": -1}}

    def step(self, action):
        self.place += 1 + int(action)
        info = {"where": {"place": self.place}} | ({"toll": 100} if self.place % 2 else {})
        return seen(self.place), 0.0, False, self.place > 5, info


def reward_fn(achieved, desired, infos):
    return [info["where"]["place"] + info.get("toll", 0) + info.get("bonus", 0) for info in infos]


HINDSIGHT = {"reward_fn": reward_fn, "share": 1}


def assert_rewards_follow_the_infos(replay):
    batch = held(replay)
    place = batch["new_obs"]["achieved_goal"]
    assert (batch["rewards"] == place + place % 2 * 100).all()
    assert "infos" not in batch


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_vector_envs_infos_also_after_saving_and_exporting(mode, as_list, tmp_path):
    envs = SyncVectorEnv([Walk] * 3, autoreset_mode=mode)
    envs = gym.wrappers.vector.DictInfoToList(envs) if as_list else envs
    replay, obs = started(envs, hindsight=HINDSIGHT)
    play(envs, replay, 20, obs)
    assert_rewards_follow_the_infos(replay)
    replay.save(tmp_path / "replay")
    assert_rewards_follow_the_infos(load(tmp_path / "replay", hindsight=HINDSIGHT))
    replay.export(tmp_path / "steps.parquet")
    for source in (tmp_path / "steps.parquet", replay.to_pandas(), list(replay.iter_episodes())):
        assert_rewards_follow_the_infos(StepReplay(9, demonstrations=source, hindsight=HINDSIGHT))


def test_a_data_set_with_the_infos_of_its_observations():
    infos = [{"where": {"place": t}, "toll": t % 2 * 100} for t in range(4)]
    episode = {"obs": seen(np.arange(4)), "actions": [0] * 3, "rewards": [0.0] * 3, "infos": infos}
    (episodes := EpisodeReplayBuffer(9)).add_dataset([episode])
    for source in ([episode], episodes.to_pandas()):
        (replay := StepReplay(9, hindsight=HINDSIGHT)).add_dataset(source)
        assert held(replay)["rewards"].tolist() == [101, 2, 103]


def test_further_columns_join_the_infos_and_a_lock_is_left_out():
    replay = StepReplay(9, num_envs=2, autoreset=None, hindsight=HINDSIGHT)
    infos = {"where": {"place": torch.tensor([1, 2])}, "toll": 10, "lock": threading.Lock()}
    with pytest.warns(UserWarning, match=r"\['lock'\] cannot be copied"):
        replay.add(
            seen([0, 0]), [0, 0], [0, 0], seen([1, 2]), *np.zeros((2, 2)), infos, bonus=[0.5, 0]
        )
    assert held(replay)["rewards"].tolist() == [11.5, 12]


def test_each_agent_gets_its_own_infos_in_steps_and_in_turns():
    team, turns = (StepReplay(9, agents=["a", "b"], hindsight=HINDSIGHT) for _ in range(2))
    infos, zeros = {"a": {"where": {"place": 1}}, "b": {"where": {"place": 2}}}, {"a": 0, "b": 0}
    obs, new_obs = (dict.fromkeys("ab", seen(t)) for t in range(2))
    team.add(obs, zeros, zeros, new_obs, False, False, infos)
    assert held(team)["rewards"].tolist() == [[1, 2]]
    for t, agent in enumerate("abab"):
        turns.add_turn(agent, seen(t), 0, False, False, 0, infos={"where": {"place": t}})
    assert held(turns)["rewards"].tolist() == [2, 3]


def test_without_hindsight_infos_take_no_room():
    replays = [StepReplay(9, seed=0) for _ in range(2)]
    for replay, infos in zip(replays, [None, {"toll": 1}], strict=True):
        replay.add(seen(0), 0, 0, seen(1), True, False, infos)
    assert replays[0].get_state() == replays[1].get_state()
