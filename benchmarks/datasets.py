"""Importing beside h5py, sampling with hindsight beside without, and the memory of an export."""

import functools
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rllib_mabuffers import StepReplay

from .measure import Ratio, in_new_process, in_turn, print_machine, print_table, resident

STEPS = 10**6


def d4rl_file(path: Path, length: int, compression: str | None) -> None:
    """The shapes of D4RL's HalfCheetah."""
    rng = np.random.default_rng(0)
    seen = rng.random((STEPS // length, length + 1, 17), np.float32)
    columns = {
        "observations": seen[:, :-1].reshape(STEPS, -1),
        "next_observations": seen[:, 1:].reshape(STEPS, -1),
        "actions": rng.random((STEPS, 6), np.float32),
        "rewards": rng.random(STEPS, np.float32),
        "terminals": np.zeros(STEPS, bool),
        "timeouts": np.arange(STEPS) % length == length - 1,
    }
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file.create_dataset(name, data=values, compression=compression)


def importing(path: Path) -> None:
    def read() -> Any:
        with h5py.File(path) as file:
            return {name: file[name][()] for name in file}

    rows = []
    for length, compression in [(1000, None), (50, None), (1000, "gzip")]:
        d4rl_file(path, length, compression)
        calls = {"h5py": read, "ours": lambda: StepReplay(STEPS, alpha=0.6).add_dataset(path)}
        h5, ours = (own / 1e3 for own in in_turn(calls, 3 if compression else 7, 0.01).values())
        rows.append(
            [f"episodes of {length}, {compression or 'not compressed'}", h5, ours, Ratio(ours / h5)]
        )
    print_table(["a million steps", "h5py, ms", "add_dataset, ms", "ratio"], rows)


def with_goals(envs: int, length: int, hindsight: Any) -> StepReplay:
    """A full buffer with the shapes of Gymnasium-Robotics' FetchPush."""
    rng, replay = np.random.default_rng(0), StepReplay(2**19, num_envs=envs, hindsight=hindsight)
    sizes = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
    seen = [
        {n: rng.random((envs, size), np.float32) for n, size in sizes.items()}
        for _ in range(length + 1)
    ]
    actions, rewards, no = np.zeros((envs, 4), np.float32), np.zeros(envs), np.zeros(envs, bool)
    for turn in range(replay.capacity // envs):
        t = turn % length
        replay.add(seen[t], actions, rewards, seen[t + 1], no, no | (t == length - 1))
    return replay


def hindsight() -> None:
    zeros, rows = np.zeros(4096), []
    free = {"reward_fn": lambda achieved, *_: zeros[: len(achieved)]}
    for length in (50, 1000):
        replays = {"plain": with_goals(64, length, None), "hindsight": with_goals(64, length, free)}
        for n_step in (1, 3):
            calls = {n: functools.partial(own.sample, 256, n_step) for n, own in replays.items()}
            plain, ours = in_turn(calls).values()
            rows.append(
                [f"episodes of {length}, n_step={n_step}", plain, ours, Ratio(ours / plain)]
            )
    print_table(["sample(256)", "without, µs", "with hindsight, µs", "ratio"], rows)


def exporting(path: Path) -> list[float]:
    """The buffer's gigabytes, the seconds of its export, and the peak's excess in percent."""
    start, rng, envs = resident(), np.random.default_rng(0), 4096
    replay, no = StepReplay(1600 * envs, num_envs=envs, alpha=0.6), np.zeros(envs, bool)
    obs = rng.random((envs, 64), np.float32)
    for turn in range(1600):
        new_obs = rng.random((envs, 64), np.float32)
        replay.add(obs, no.astype(int), obs[:, 0], new_obs, no, no | (turn % 200 == 199))
        obs = new_obs
    before, began = resident(), time.monotonic()
    replay.export(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return [
        (before - start) / 1e9,
        time.monotonic() - began,
        100 * (peak - before) / (before - start),
    ]


def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as directory:
        figures = in_new_process(exporting, Path(directory, "rows.parquet"))
        print_table(["buffer, GB", "export, s", "extra memory at the peak, %"], [figures])
        importing(Path(directory, "steps.h5"))
    hindsight()


if __name__ == "__main__":
    main()
