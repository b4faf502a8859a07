"""How cost grows: with capacity, with the shape of the batches, and in a new process."""

from examples import local_ray

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers

from .common.measure import bytes_per_step, in_new_process, in_turn
from .common.peers import filled, make_rows
from .common.report import Ratio, begin, print_table

SHAPES = {
    "12 columns": (1, {}),
    "16 policies": (16, {}),
    "lockstep, 4 policies": (4, {"replay_mode": "lockstep"}),
    "sequences of 16": (1, {"storage_unit": "sequences", "replay_sequence_length": 16}),
}


def capacities() -> None:
    peers, memory = {}, {}
    for capacity in (10**6, 10**7):
        peers[capacity], memory[capacity] = bytes_per_step(lambda n: filled("ours", n), capacity)
    times = in_turn({str(n): lambda peer=peer: peer.sample(256) for n, peer in peers.items()})
    rows = [[f"{n:,}", times[str(n)] / 256 * 1000, memory[n]] for n in peers]
    print_table(["capacity", "nanoseconds a sampled row", "resident bytes a row"], rows)


def rllib_batch(policies: int, count: int = 64) -> MultiAgentBatch:
    """The twelve columns that RLlib's old stack makes."""
    zeros = np.zeros(count, np.int64)
    columns = make_rows(count) | {
        "infos": np.array([{}] * count),
        "t": np.arange(count),
        "weights": np.ones(count, np.float32),
        **dict.fromkeys(("eps_id", "unroll_id"), zeros),
    }
    batches = {f"p{i}": SampleBatch(columns, agent_index=zeros + i) for i in range(policies)}
    return MultiAgentBatch(batches, count)


def shape_calls(package: Any, capacity: int, policies: int, options: dict) -> dict[str, Callable]:
    buffer = package.MultiAgentPrioritizedReplayBuffer(capacity, **options)
    batch, items = rllib_batch(policies), 256 // options.get("replay_sequence_length", 1)
    if "storage_unit" in options:
        del batch["p0"]["infos"]  # RLlib cannot pad it.
    for _ in range(capacity // 64 + 1):
        buffer.add(batch)
    return {"add": lambda: buffer.add(batch), "sample": lambda: buffer.sample(items)}


def shapes() -> None:
    rows = []
    for name, shape in SHAPES.items():
        calls = {"ours": shape_calls(rllib_mabuffers, 2**17, *shape)}
        calls["RLlib"] = shape_calls(rllib, 2**9, *shape)
        rows.append([name])
        for operation in ("add", "sample"):
            times = in_turn({peer: own[operation] for peer, own in calls.items()}, rounds=5)
            rows[-1] += [times["ours"], Ratio(times["RLlib"] / times["ours"])]
    header = ["add 64 steps, µs", "RLlib / ours", "sample 256 steps, µs", "RLlib / ours"]
    print_table(["batches", *header], rows)


def first_update() -> float:
    """CPU seconds until our DQN has made its first update, beyond importing and starting Ray."""
    local_ray.start()
    start, config = time.process_time(), rllib_mabuffers.DQNConfig().environment("CartPole-v1")
    config.training(num_steps_sampled_before_learning_starts=8)
    config.reporting(min_sample_timesteps_per_iteration=16, min_time_s_per_iteration=0)
    config.build_algo().train()
    return time.process_time() - start


def main() -> None:
    begin(__doc__)
    in_new_process(capacities)
    shapes()
    with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
        rows = [[kernels, in_new_process(first_update)] for kernels in ("compiled", "cached")]
    print_table(["kernels", "CPU seconds until DQN's first update"], rows)


if __name__ == "__main__":
    main()
