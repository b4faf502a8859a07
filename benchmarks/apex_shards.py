"""What one shard's process spends on Ape-X's requests, and the shards that the paper would need.

Horgan et al. ran 360 actors that made 12,500 transitions a second. The learner is taken to use
19 batches of 512 a second.
"""

from examples import local_ray

import math
import time
from collections.abc import Callable

import numpy as np
import ray
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import ShardedReplay

from .common.report import begin, print_table

FRAGMENT, BATCH = 50, 512
PAPER_TRANSITIONS, LEARNER_BATCHES = 12_500, 19
OBSERVATIONS = {"4 floats": ((4,), np.float32), "84x84x4 bytes": ((84, 84, 4), np.uint8)}


def fragment(shape: tuple[int, ...], dtype: type) -> SampleBatch:
    rng = np.random.default_rng(0)
    obs = rng.integers(255, size=(FRAGMENT + 3, *shape)).astype(dtype)
    return SampleBatch(
        obs=obs[:-3],
        new_obs=obs[3:],
        actions=rng.integers(4, size=FRAGMENT),
        rewards=np.ones(FRAGMENT, np.float32),
        terminateds=np.zeros(FRAGMENT, bool),
        n_step=np.full(FRAGMENT, 3, np.int32),
        weights=rng.random(FRAGMENT, np.float32),
    )


def cost(replay: ShardedReplay, call: Callable[[], None]) -> tuple[float, float]:
    """Seconds a call: as its one user waits, and of the shard's CPU."""

    def shard_clock() -> float:
        return ray.get(replay.shards[0].__ray_call__.remote(lambda _: time.process_time()))

    call()
    count, cpu, start = 0, shard_clock(), time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 2:
        call()
        count += 1
    return elapsed / count, (shard_clock() - cpu) / count


def measure(shape: tuple[int, ...], dtype: type) -> list[float]:
    replay, rows = ShardedReplay({"capacity": 10_000, "seed": 0}, 1), fragment(shape, dtype)
    while len(replay) < replay.capacity:
        replay.add(rows)

    def learn() -> None:
        ids = replay.sample(BATCH)["default_policy"]["batch_indexes"]
        replay.update_priorities({"default_policy": (ids, ids % 7)})

    (add, add_cpu), (batch, batch_cpu) = cost(replay, lambda: replay.add(rows)), cost(replay, learn)
    replay.close()
    cores = PAPER_TRANSITIONS / FRAGMENT * add_cpu + LEARNER_BATCHES * batch_cpu
    return [FRAGMENT / add, 1 / batch, add_cpu * 1e3, batch_cpu * 1e3, cores, math.ceil(2 * cores)]


def main() -> None:
    begin(__doc__)
    local_ray.start(num_cpus=2)
    print_table(
        [
            "observation", "transitions added/s", "batches/s", "shard CPU ms an add",
            "shard CPU ms a batch", "cores at the paper's rates", "shards, half loaded",
        ],
        [[name, *measure(*kind)] for name, kind in OBSERVATIONS.items()],
    )  # fmt: skip


if __name__ == "__main__":
    main()
