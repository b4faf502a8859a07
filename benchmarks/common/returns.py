"""The return of a policy, or of random play as a control."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


def mean_return(
    env: str | Callable[[], gym.Env],
    episodes: int,
    seed: int,
    act: Callable[[np.ndarray], Any] | None = None,
) -> float:
    """Of one episode in each of some envs, which `act` steps together, or else random play."""
    make = (lambda: gym.make(env)) if isinstance(env, str) else env
    envs = gym.vector.SyncVectorEnv([make] * episodes)
    observations, _ = envs.reset(seed=seed)
    envs.action_space.seed(seed)
    total, running = 0.0, np.ones(episodes, bool)
    while running.any():
        actions = act(observations) if act else envs.action_space.sample()
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        total += rewards[running].sum()
        running &= ~(terminated | truncated)
    return total / episodes
