"""How cost grows: with capacity, with the shape of the batches, and in a new process."""

from examples import local_ray  # noqa: F401

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers

from .measure import Ratio, in_new_process, in_turn, print_machine, print_table, resident
from .peers import filled, make_rows

SHAPES = {
    "12 columns": (1, {}),
    "16 policies": (16, {}),
    "lockstep, 4 policies": (4, {"replay_mode": "lockstep"}),
    "sequences of 16": (1, {"storage_unit": "sequences", "replay_sequence_length": 16}),
}


def capacities() -> None:
    filled("ours", 256)
    peers, memory = {}, {}
    for capacity in (10**6, 10**7):
        before = resident()
        peers[capacity] = filled("ours", capacity)
        memory[capacity] = (resident() - before) / capacity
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


def first_calls() -> float:
    batch, start = rllib_batch(1), time.perf_counter()
    buffer = rllib_mabuffers.MultiAgentPrioritizedReplayBuffer(10**6)
    buffer.add(batch)
    buffer.sample(32)
    return time.perf_counter() - start


def main() -> None:
    print_machine()
    in_new_process(capacities)
    shapes()
    first = "import, first add and first sample, beyond importing RLlib"
    print_table(["in a new process", "seconds"], [[first, in_new_process(first_calls)]])


if __name__ == "__main__":
    main()
