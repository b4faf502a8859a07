"""`frame_stack=4` on 84x84x4 observations: memory, and sampling beside a bare gather."""

from examples import local_ray  # noqa: F401

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer

from . import atari
from .measure import in_new_process, in_turn, print_machine, print_table, resident

GATHERED = 50_000  # Whole stacks that the bare gather draws from: 2.8 GB.


def noise() -> Iterator[np.ndarray]:
    """Episodes of 500 steps in which no frame ever repeats."""
    rng = np.random.default_rng(0)
    while True:
        yield np.frombuffer(rng.bytes(501 * 84 * 84), np.uint8).reshape(501, 84, 84)


def fragments(recording: Path | None) -> Iterator[SampleBatch]:
    for frames in atari.episodes(recording) if recording else noise():
        for start in range(0, len(frames) - 1, 50):
            t = np.arange(start, min(start + 51, len(frames)))
            stacks = np.stack([frames[np.maximum(t - back, 0)] for back in (3, 2, 1, 0)], axis=-1)
            zeros = np.zeros(len(t) - 1, np.float32)
            yield SampleBatch(
                obs=stacks[:-1],
                new_obs=stacks[1:],
                actions=zeros.astype(np.int64),
                rewards=zeros,
                terminateds=t[1:] == len(frames) - 1,
                truncateds=zeros > 0,
            )


def measure(recording: Path | None, capacity: int, frame_stack: int | None) -> list[float]:
    batches = fragments(recording)
    warm = MultiAgentPrioritizedReplayBuffer(100, frame_stack=frame_stack)
    for batch in itertools.islice(batches, 30):
        warm.add(batch)
    before = resident()
    buffer = MultiAgentPrioritizedReplayBuffer(capacity, frame_stack=frame_stack)
    while buffer.num_added < capacity + 5000:
        buffer.add(next(batches))
    used = resident() - before

    rng = np.random.default_rng(0)
    whole = [np.ones((GATHERED, 84, 84, 4), np.uint8) for _ in ("obs", "new_obs")]

    def gather() -> object:
        ids = rng.integers(GATHERED, size=256)
        return [column.take(ids, 0) for column in whole]

    times = in_turn({"ours": lambda: buffer.sample(256), "gather": gather})
    return [used / capacity, used / 1e9, *times.values(), times["ours"] / times["gather"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(tempfile.gettempdir(), "atari.frames")
    parser.add_argument("--recording", type=Path, default=default, help="made if missing; 7 GB")
    parser.add_argument("--transitions", type=int, default=10**6)
    args = parser.parse_args()
    print_machine()
    atari.record(args.recording, args.transitions + 20_000)
    runs = [
        ("noise, plain", None, GATHERED, None),
        ("noise, frame_stack=4", None, GATHERED, 4),
        (f"{atari.GAME}, frame_stack=4", args.recording, args.transitions, 4),
    ]
    header = ["bytes a transition", "GB", "sample 256, µs", "bare gather, µs", "ratio"]
    rows = [[name, f"{run[1]:,}", *in_new_process(measure, *run)] for name, *run in runs]
    print_table(["frames", "transitions", *header], rows)


if __name__ == "__main__":
    main()
