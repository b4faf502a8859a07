"""A buffer twice the size of a memory cap, with `storage_dir`.

Run it under a cap: systemd-run --user --scope -p MemoryMax=1500M python -m benchmarks.memory_cap
"""

import tempfile
import time

import numpy as np
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, SampleBatch

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer
from rllib_mabuffers.core.common.memory import memory_limit

from .common.measure import in_turn
from .common.report import begin, print_table

WIDTH = 7056


def main() -> None:
    parent = begin(__doc__, directory={"default": ".", "help": "not in memory"}).directory
    cap = memory_limit()
    capacity = -(-2 * cap // (4 * WIDTH))
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        buffer = MultiAgentPrioritizedReplayBuffer(capacity, storage_dir=directory)
        start = time.perf_counter()
        for first in range(0, capacity, 256):
            obs = np.arange(first, first + 256, dtype=np.int32)[:, None].repeat(WIDTH, 1)
            buffer.add(SampleBatch(obs=obs))
        filling = time.perf_counter() - start

        def sample() -> None:
            batch = buffer.sample(256)[DEFAULT_POLICY_ID]
            assert (batch["obs"][:, ::100] == batch["batch_indexes"][:, None]).all()

        sampling = in_turn({"sample": sample}, seconds=1)["sample"]
        size = buffer.stats()[f"policy_{DEFAULT_POLICY_ID}"]["est_size_bytes"]
    print_table(
        ["cap, GB", "buffer, GB", "filling, MB/s", "sample 256, ms"],
        [[cap / 1e9, size / 1e9, size / 1e6 / filling, sampling / 1000]],
    )


if __name__ == "__main__":
    main()
