"""Each kind of buffer's speed and memory beside those of an earlier commit, in turn.

It uses public names only. What the earlier commit lacks is left blank.
"""

import contextlib
import ctypes
import functools
import importlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rllib_mabuffers

from . import episodes, frames, operations, steps, team_sampling
from .common import peers
from .common.measure import bytes_per_step
from .common.report import Ratio, begin, print_table, some_of

ROUNDS, TURN_SECONDS = 75, 0.008


class Operation(NamedTuple):
    """`run` is timed. If there is a `prepare`, it makes the argument of each run, untimed."""

    run: Callable[..., object]
    prepare: Callable[[], Any] | None = None


Operations = dict[str, Operation]


def td_errors(*shape: int) -> Iterator[np.ndarray]:
    return itertools.cycle(np.random.default_rng(0).random((101, *shape)) + 0.01)


def batch_buffer(package: Any, capacity: int) -> Operations:
    peer = peers.fill(type("Peer", (peers.Ours,), {"package": package})(capacity))
    return {name: Operation(call) for name, call in operations.operations(peer).items()}


def frame_stacks(package: Any, capacity: int) -> Operations:
    buffer = package.MultiAgentPrioritizedReplayBuffer(capacity, frame_stack=4)
    fragments = frames.fragments(None)
    while buffer.num_added <= capacity:
        buffer.add(next(fragments))
    return {"sample 256": Operation(lambda: buffer.sample(256))}


def step_replay(package: Any, capacity: int, envs: int) -> Operations:
    peer, errors = steps.Ours(capacity, envs, package), td_errors(256)
    calls = steps.fill(peer, capacity, steps.script(envs))
    update = Operation(lambda ids: peer.update(ids, next(errors)), lambda: peer.sample(256))
    return {name: Operation(call) for name, call in calls.items()} | {"update 256": update}


def team(package: Any, capacity: int) -> Operations:
    replay = package.StepReplay(capacity, agents=range(team_sampling.AGENTS), alpha=peers.ALPHA)
    stream, errors = itertools.cycle(list(team_sampling.team_steps(5))), td_errors(32, 24)
    for step in itertools.islice(stream, capacity + 1):
        replay.add(**step)

    def windows() -> Any:
        return replay.sample_sequences(32, length=20, burn_in=4)["batch_indexes"]

    return {
        "add": Operation(lambda: replay.add(**next(stream))),
        "sample_joint 256": Operation(lambda: replay.sample_joint(256, n_step=3)),
        "sample 32 windows": Operation(windows),
        "sample 32 whole episodes": Operation(lambda: replay.sample_sequences(32)),
        "update 32 windows": Operation(
            lambda ids: replay.update_priorities(ids, next(errors)), windows
        ),
    }


def episode_buffer(package: Any, capacity: int) -> Operations:
    buffer, errors = episodes.filled(package, capacity), td_errors(256)
    request = {"n_step": 3, "gamma": 0.99, "beta": peers.BETA}

    def new_errors() -> Any:
        batches = buffer.sample_batch(256, **request).policy_batches
        return {module: (rows["batch_indexes"], next(errors)) for module, rows in batches.items()}

    return {
        "add 1 step": Operation(buffer.add, functools.partial(next, episodes.chunks(1))),
        "add 20 steps": Operation(buffer.add, functools.partial(next, episodes.chunks(20))),
        "sample_batch 256": Operation(lambda: buffer.sample_batch(256, **request)),
        "sample 256": Operation(lambda: buffer.sample(256, **request)),
        "sample_batch 32 sequences": Operation(
            lambda: buffer.sample_batch(32 * 20, batch_length_T=20, beta=peers.BETA)
        ),
        "update 256": Operation(buffer.update_priorities, new_errors),
    }


class Case(NamedTuple):
    """`fill` makes a full buffer of the class `needs`, from a package and a capacity."""

    needs: str
    fill: Callable[[Any, int], Operations]
    capacity: int


CASES = {
    "batches": Case("MultiAgentPrioritizedReplayBuffer", batch_buffer, operations.CAPACITY),
    "frame stacks": Case("MultiAgentPrioritizedReplayBuffer", frame_stacks, 20_000),
    "steps, 1 env": Case("StepReplay", functools.partial(step_replay, envs=1), 2**17),
    "steps, 64 envs": Case("StepReplay", functools.partial(step_replay, envs=64), 2**20),
    "team": Case("StepReplay", team, 50_000),
    "episodes": Case("MultiAgentPrioritizedEpisodeReplayBuffer", episode_buffer, 200_000),
}


@contextlib.contextmanager
def imported_commit(commit: str) -> Iterator[Any]:
    """The package as of `commit`. Its imports are all relative, so it can be called `earlier`."""
    archive = ["git", "archive", "--prefix=earlier/", f"{commit}:rllib_mabuffers"]
    files = subprocess.check_output(archive, cwd=Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["tar", "-x", "-C", directory], input=files, check=True)
        sys.path.append(directory)
        yield importlib.import_module("earlier")


def filled(case: Case, package: Any) -> tuple[Operations, float]:
    return bytes_per_step(functools.partial(case.fill, package), case.capacity)


def keep_freed_memory() -> None:
    """Have glibc reuse large samples' memory. Page faults would otherwise hide the work."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def turn(operation: Operation) -> float:
    """Microseconds a call, over one short turn."""
    (run, prepare), count, spent = operation, 0, 0.0
    end = time.perf_counter() + TURN_SECONDS
    while not count or time.perf_counter() < end:
        arguments = [prepare()] if prepare else []
        start = time.perf_counter()
        run(*arguments)
        count, spent = count + 1, spent + time.perf_counter() - start
    return spent / count * 1e6


def timed(before: Operation | None, now: Operation) -> list[float | None]:
    """The median time of each, and the median ratio of neighbouring turns, which drifts least.

    `before` has no time if it calls a method that its commit lacks.
    """
    try:
        if before:
            turn(before)
    except AttributeError:
        before = None
    turn(now)
    rounds = [(before and turn(before), turn(now)) for _ in range(ROUNDS)]
    earlier, later = zip(*rounds, strict=True)
    if not before:
        return [None, statistics.median(later), None]
    ratio = Ratio(statistics.median(new / old for old, new in rounds))
    return [statistics.median(earlier), statistics.median(later), ratio]


def compared(label: str, before: float | None, now: float) -> list[object]:
    return [label, before, now, before and Ratio(now / before)]


def main() -> None:
    args = begin(__doc__, commit={}, cases=some_of(CASES))
    keep_freed_memory()
    times, memory = [], []
    with imported_commit(args.commit) as earlier:
        for name in args.cases:
            case = CASES[name]
            old, old_bytes = filled(case, earlier) if hasattr(earlier, case.needs) else ({}, None)
            new, new_bytes = filled(case, rllib_mabuffers)
            memory.append(compared(name, old_bytes, new_bytes))
            times += [[f"{name}: {op}", *timed(old.get(op), new[op])] for op in new]
    print_table(["µs a call", args.commit, "now", "ratio"], times)
    print_table(["resident bytes a step", args.commit, "now", "ratio"], memory)


if __name__ == "__main__":
    main()
