"""Envs that keep a log of their steps, and the comparison of a buffer with such a log."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest

from rllib_mabuffers import StepReplay
from rllib_mabuffers.core import nests


class Logged(gym.Wrapper):
    """Keeps the steps of each episode, as the env itself made them."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **options):
        self.last, info = self.env.reset(**options)
        self.log.append([])
        return self.last, info

    def step(self, action):
        result = self.env.step(action)
        self.log[-1].append((self.last, int(action), *result[:4]))
        self.last = result[0]
        return result


def cartpole():
    return Logged(gym.make("CartPole-v1", max_episode_steps=14))


def transitions_of(episodes, n_step, gamma=0.5):
    found = Counter()
    for steps in episodes:
        for t, (obs, action, *_) in enumerate(steps):
            span = steps[t : t + n_step]
            reward = sum(gamma**k * step[3] for k, step in enumerate(span))
            _, _, new_obs, _, *flags = span[-1]
            seen, after = np.asarray(obs).tobytes(), np.asarray(new_obs).tobytes()
            found[seen, action, reward, after, *flags, len(span)] += 1
    return found


def sampled(replay, n_step):
    batch = held(replay, n_step, 0.5)
    names = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "n_step"]
    return Counter(
        tuple(batch[n][i].tobytes() if "obs" in n else batch[n][i].item() for n in names)
        for i in range(len(replay))
    )


def assert_holds(replay, episodes):
    assert len(replay) == sum(map(len, episodes))
    for n_step in (1, 3):
        assert sampled(replay, n_step) == transitions_of(episodes, n_step)


def play(envs, replay, steps, obs, after=None):
    for _ in range(steps):
        actions = envs.action_space.sample()
        new_obs, rewards, terminateds, truncateds, infos = envs.step(actions)
        replay.add(obs, actions, rewards, new_obs, terminateds, truncateds, infos)
        obs = new_obs if after is None else after(new_obs, terminateds | truncateds)
    return obs


def started(envs, **options):
    envs.action_space.seed(0)
    return StepReplay.for_env(envs, 10_000, seed=0, **options), envs.reset(seed=0)[0]


def logs_of(envs):
    return [steps for log in envs.unwrapped.get_attr("log") for steps in log]


def assert_refused(replay, step, message):
    before = replay.get_state()
    with pytest.raises(ValueError, match=message):
        replay.add(**step)
    assert replay.get_state() == before


def held(replay, *args, **kwargs):
    """A sample with each held step once, oldest first."""
    batch = replay.sample(25 * len(replay) + 200, *args, **kwargs)
    first = np.unique(batch["batch_indexes"], return_index=True)[1]
    batch.pop("agents", None)
    return nests.select(batch, first)
