"""Importing beside h5py, the memory of imports and exports, and the cost of hindsight."""

import functools
import re
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from rllib_mabuffers import StepReplay

from .common.measure import in_new_process, in_turn, resident
from .common.report import Ratio, begin, print_table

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
        h5, ours = (own / 1e3 for own in in_turn(calls, 3 if compression else 21, 0.01).values())
        rows.append(
            [f"episodes of {length}, {compression or 'not compressed'}", h5, ours, Ratio(ours / h5)]
        )
    print_table(["a million steps", "h5py, ms", "add_dataset, ms", "ratio"], rows)


def image_files(directory: Path, steps: int) -> None:
    """One episode of noisy 84x84 frames with next observations, in each format."""
    frames = np.random.default_rng(0).integers(256, size=(steps + 1, 84, 84), dtype=np.uint8)
    columns = {
        "obs": frames[:-1],
        "new_obs": frames[1:],
        "actions": np.zeros(steps, np.int64),
        "rewards": np.zeros(steps, np.float32),
        "terminateds": np.arange(steps) == steps - 1,
    }
    with h5py.File(directory / "HDF5", "w") as file:
        file.update(columns)
    with (directory / "npz").open("wb") as file:
        np.savez(file, **columns)
    replay = StepReplay(steps)
    replay.add_dataset(columns)
    replay.export(directory / "an export")
    frame = pd.read_parquet(directory / "an export")
    frame.to_parquet(directory / "that, saved again by pandas")
    frame.sample(frac=1, random_state=0).to_parquet(directory / "that, shuffled")


def image_episodes(steps: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for _ in range(steps // 500):
        frames = rng.integers(256, size=(501, 84, 84), dtype=np.uint8)
        yield {"obs": frames, "actions": np.zeros(500, np.int64), "rewards": np.zeros(500)}


def import_images(path: Path, steps: int, held: int) -> tuple[float, float]:
    """The seconds of an import, and its peak's megabytes beyond the buffer's own size."""
    with tempfile.TemporaryDirectory() as directory:  # Loads the libraries and the kernels.
        image_files(Path(directory), 2)
        StepReplay(9).add_dataset(Path(directory, "that, shuffled"))
    replay = StepReplay(held + steps)
    replay.add_dataset(image_episodes(held))
    before, size = resident(), replay.stats()["est_size_bytes"]
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
    began = time.monotonic()
    replay.add_dataset(path if path.exists() else image_episodes(steps))
    seconds, grown = time.monotonic() - began, replay.stats()["est_size_bytes"] - size
    assert len(replay) == held + steps
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, (int(peak[1]) * 1024 - before - grown) / 1e6


def importing_images(directory: Path) -> None:
    """The shorter time and the higher peak of two runs."""
    names = ["HDF5", "npz", "an export", "that, saved again by pandas", "that, shuffled"]
    cases = [*((name, 0) for name in [*names, "a generator"]), ("HDF5", 20_000)]
    rows = [[name + f", into a buffer of {held:,}" * bool(held)] for name, held in cases]
    for steps in (5_000, 50_000):
        in_new_process(image_files, directory, steps)
        for row, (name, held) in zip(rows, cases, strict=True):
            runs = [in_new_process(import_images, directory / name, steps, held) for _ in range(2)]
            row += [min(seconds for seconds, _ in runs), max(peak for _, peak in runs)]
    figures = [f"{n} steps, {unit}" for n in ("5,000", "50,000") for unit in ("s", "MB more")]
    print_table(["84x84 images from", *figures], rows)


def with_goals(envs: int, length: int, hindsight: Any) -> StepReplay:
    """A full buffer with the shapes of Gymnasium-Robotics' FetchPush."""
    rng = np.random.default_rng(0)
    replay = StepReplay(2**19, num_envs=envs, autoreset=None, hindsight=hindsight)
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
    replay = StepReplay(1600 * envs, num_envs=envs, autoreset=None, alpha=0.6)
    no = np.zeros(envs, bool)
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
    begin(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        figures = in_new_process(exporting, Path(directory, "rows.parquet"))
        print_table(["buffer, GB", "export, s", "extra memory at the peak, %"], [figures])
        importing(Path(directory, "steps.h5"))
        importing_images(Path(directory))
    hindsight()


if __name__ == "__main__":
    main()
