"""`frame_stack=4` on 84x84x4 uint8 observations, with and without `compress`."""

import functools
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer

from .common import atari
from .common.measure import RUNS, in_new_process, in_turn, in_two_processes, resident
from .common.report import begin, print_table, some_of, span

STEPS = {
    "pong": 10**6,
    "breakout": 10**6,
    "ms_pacman": 10**6,
    "riverraid": 200_000,
    "noise": 200_000,
}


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


def filled(recording: Path | None, capacity: int, compress: bool) -> tuple[object, int]:
    """A buffer that has begun to evict, and the resident bytes that it took."""
    batches, before = fragments(recording), resident()
    buffer = MultiAgentPrioritizedReplayBuffer(capacity, frame_stack=4, compress=compress)
    while buffer.num_added < capacity + 2000:
        buffer.add(next(batches))
    batches.close()
    return buffer, resident() - before


def measure(recording: Path | None, capacity: int) -> list[object]:
    warnings.filterwarnings("ignore", ".* saves little")
    for compress in (False, True):  # Compiled code is not the frames' memory.
        filled(recording, 100, compress)[0].sample(256)
    calls, memory = {}, []
    for name, compress in [("plain", False), ("compressed", True)]:
        buffer, used = filled(recording, capacity, compress)
        calls[name] = functools.partial(buffer.sample, 256)
        memory.append(used / capacity)
    plain, compressed = np.transpose([list(in_turn(calls).values()) for _ in range(RUNS)])
    ratios = compressed / plain
    return [*memory, np.median(plain), np.median(compressed), span(ratios)]


def main() -> None:
    default = Path(tempfile.gettempdir(), "atari")
    recordings = {"type": Path, "default": default, "help": "made if missing; 23 GB"}
    args = begin(__doc__, recordings=recordings, games=some_of(STEPS))
    args.recordings.mkdir(exist_ok=True)
    paths = {game: args.recordings / game for game in args.games if game != "noise"}
    in_two_processes(atari.record, [(g, path, STEPS[g] + 10_000) for g, path in paths.items()])
    rows = [
        [game, f"{STEPS[game]:,}", *in_new_process(measure, paths.get(game), STEPS[game])]
        for game in args.games
    ]
    header = ["bytes a step", "compressed", "sample 256, µs", "compressed", "ratio"]
    print_table(["frames", "steps", *header], rows)


if __name__ == "__main__":
    main()
