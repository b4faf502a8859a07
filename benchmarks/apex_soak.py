"""Memory and object-store use over ten minutes of Ape-X or R2D2, from when the shards are full."""

from examples import local_ray
from examples.r2d2_cartpole import r2d2_config

import collections
import time

import numpy as np
import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from rllib_mabuffers import ApexDQNConfig

from .common.apex import CARTPOLE, NUM_CPUS, steps
from .common.plots import plot
from .common.report import begin, print_table

ROLES = {"ray::Shard": "shards", "ray::Apex": "runners"}
STORE = "object store"


def megabytes() -> dict[str, float]:
    """The private memory of each kind of process, and what the object store holds."""
    own, used = psutil.Process(), collections.Counter()
    for process in (own, *own.children(recursive=True)):
        try:
            role = next((r for name, r in ROLES.items() if process.name().startswith(name)), None)
            role = "driver and learner" if process == own else role or "Ray itself"
            used[role] += process.memory_full_info().uss
        except psutil.NoSuchProcess:
            continue
    state = get_state_from_address(ray.get_runtime_context().gcs_address)
    used[STORE] = get_memory_info_reply(state).store_stats.object_store_bytes_used
    return {role: size / 1e6 for role, size in used.items()}


def draw(minutes: np.ndarray, series: dict[str, np.ndarray], name: str, file: str) -> None:
    with plot(file, (8, 4.5), f"{name} on CartPole, with full shards") as figure:
        processes, store = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        for role, values in series.items():
            (store if role == STORE else processes).plot(minutes, values, label=role)
        processes.set(ylabel="private memory, MB", ylim=0)
        processes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        store.set(ylabel="object store, MB", ylim=0, xlabel="minutes")


def main() -> None:
    r2d2 = {"action": "store_true", "default": False, "help": "with the settings of its example"}
    args = begin(__doc__, minutes={"type": float, "default": 10}, r2d2=r2d2)
    local_ray.start(num_cpus=NUM_CPUS, log_to_driver=False)
    config = r2d2_config() if args.r2d2 else ApexDQNConfig().update_from_dict(CARTPOLE)
    algorithm = config.debugging(seed=0).build_algo()
    while (
        algorithm.train()["replay_buffer"]["num_entries"] < algorithm.local_replay_buffer.capacity
    ):
        pass
    start, minutes, readings = time.perf_counter(), [], []
    while len(minutes) < 3 or minutes[-1] < args.minutes:
        result = algorithm.train()
        minutes.append((time.perf_counter() - start) / 60)
        readings.append(megabytes())
    algorithm.stop()
    series = {role: np.array([reading[role] for reading in readings]) for role in readings[0]}
    names = ("R2D2", "r2d2_soak") if args.r2d2 else ("Ape-X", "apex_soak")
    draw(np.array(minutes), series, *names)
    print("{:,} steps sampled, {:,} trained\n".format(*steps(result)))
    print_table(
        ["MB, mean", "first third", "second third", "last third", "peak"],
        [
            [role, *(part.mean() for part in np.array_split(values, 3)), values.max()]
            for role, values in series.items()
        ],
    )


if __name__ == "__main__":
    main()
