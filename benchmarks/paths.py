"""The rlkit interface on full buffers: ours beside NumPy arrays that are written step by step."""

from typing import Any

import numpy as np

from rllib_mabuffers import EnsembleReplayBuffer, PathReplayBuffer

from .common.measure import in_turn
from .common.report import Ratio, begin, print_table

CAPACITY = 1_000_000
STEPS = 1_000
OBSERVATION_DIM, ACTION_DIM = 17, 6  # HalfCheetah's.


class Arrays:
    """The plainest buffer, with the same dtypes as ours. It checks nothing."""

    def __init__(self, like: dict[str, Any]) -> None:
        def ring(key: str, dtype: Any = None) -> np.ndarray:
            return np.zeros((CAPACITY, like[key].shape[1]), dtype or like[key].dtype)

        self.observations, self.next_observations = ring("observations"), ring("observations")
        self.actions, self.rewards = ring("actions"), ring("rewards")
        self.terminals = ring("terminals", np.uint8)
        self.added = 0
        self.rng = np.random.default_rng(0)

    def add_sample(self, observation, action, reward, next_observation, terminal) -> None:
        slot = self.added % CAPACITY
        self.observations[slot] = observation
        self.actions[slot] = action
        self.rewards[slot] = reward
        self.next_observations[slot] = next_observation
        self.terminals[slot] = terminal
        self.added += 1

    def add_path(self, path: dict[str, Any]) -> None:
        for step in zip(*columns(path), strict=True):
            self.add_sample(*step)

    def random_batch(self, batch_size: int) -> dict[str, np.ndarray]:
        slots = self.rng.integers(min(self.added, CAPACITY), size=batch_size)
        return {
            "observations": self.observations[slots],
            "actions": self.actions[slots],
            "rewards": self.rewards[slots],
            "next_observations": self.next_observations[slots],
            "terminals": self.terminals[slots],
        }


def columns(path: dict[str, Any]) -> list[np.ndarray]:
    keys = ("observations", "actions", "rewards", "next_observations", "terminals")
    return [path[key] for key in keys]


def make_path() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        "observations": rng.random((STEPS, OBSERVATION_DIM), np.float32),
        "actions": rng.random((STEPS, ACTION_DIM), np.float32),
        "rewards": rng.random((STEPS, 1)),
        "next_observations": rng.random((STEPS, OBSERVATION_DIM), np.float32),
        "terminals": rng.random((STEPS, 1)) < 0.01,
        "agent_infos": [{} for _ in range(STEPS)],
        "env_infos": [{} for _ in range(STEPS)],
    }


def main() -> None:
    begin(__doc__)
    path = make_path()
    step = [column[0] for column in columns(path)]
    sizes = (CAPACITY, OBSERVATION_DIM, ACTION_DIM)
    buffers = {
        "NumPy arrays": Arrays(path),
        "PathReplayBuffer": PathReplayBuffer(*sizes, seed=0),
        "EnsembleReplayBuffer, 5 masks": EnsembleReplayBuffer(*sizes, seed=0, num_ensemble=5),
    }
    for buffer in buffers.values():
        for _ in range(CAPACITY // STEPS):
            buffer.add_path(path)
    operations = {
        f"add_path of {STEPS:,}": lambda buffer: lambda: buffer.add_path(path),
        "add_sample": lambda buffer: lambda: buffer.add_sample(*step),
        "random_batch(256)": lambda buffer: lambda: buffer.random_batch(256),
    }
    figures = {
        operation: in_turn({name: bind(buffer) for name, buffer in buffers.items()})
        for operation, bind in operations.items()
    }
    print("Microseconds a call:\n")
    print_table(["", *figures], [[n, *(f[n] for f in figures.values())] for n in buffers])
    print("Times as fast as the NumPy arrays:\n")
    ratios = [[n, *(Ratio(f["NumPy arrays"] / f[n]) for f in figures.values())] for n in buffers]
    print_table(["", *figures], ratios[1:])


if __name__ == "__main__":
    main()
