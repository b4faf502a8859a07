"""`StepReplay` beside cpprb and Tianshou: one step of all envs, sample 256 and update 256."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import rllib_mabuffers

from .common.measure import bytes_per_step, in_new_process, in_turn
from .common.peers import ALPHA, BETA, Cpprb, Rows, Tianshou, make_rows
from .common.report import Ratio, begin, print_table

EPISODE = 200
CAPACITIES = {64: 2**20, 1: 2**17}
"""By the number of envs. A single env would take minutes to fill the larger one."""


class Ours:
    def __init__(self, capacity: int, envs: int, package: Any = rllib_mabuffers) -> None:
        self.buffer = package.StepReplay(
            capacity, num_envs=envs, autoreset=None, alpha=ALPHA, beta=BETA
        )

    def wrap(self, rows: Rows) -> Any:
        return rows

    def add(self, step: Any) -> None:
        self.buffer.add(**step)

    def sample(self, count: int) -> Any:
        return self.buffer.sample(count)["batch_indexes"]

    def update(self, ids: Any, errors: np.ndarray) -> None:
        self.buffer.update_priorities(ids, errors)


PEERS: dict[str, Callable[[int, int], Any]] = {
    "ours": Ours,
    "cpprb": lambda capacity, _: Cpprb(capacity),
    "Tianshou": Tianshou,
}


def script(envs: int) -> list[Rows]:
    """Steps that can be repeated without end. Each env ends its episodes at a time of its own."""
    rng = np.random.default_rng(0)
    seen, ends = rng.random((EPISODE, envs, 64), np.float32), rng.integers(EPISODE, size=envs)
    steps = []
    for t in range(EPISODE):
        rows, ending = make_rows(envs), ends == t
        new_obs = np.where(ending[:, None], rows["new_obs"], seen[(t + 1) % EPISODE])
        steps.append(rows | {"obs": seen[t], "new_obs": new_obs, "terminateds": ending})
    return steps


def filled(name: str, capacity: int, steps: list[Rows]) -> dict[str, Callable[[], object]]:
    return fill(PEERS[name](capacity, len(steps[0]["obs"])), capacity, steps)


def fill(peer: Any, capacity: int, steps: list[Rows]) -> dict[str, Callable[[], object]]:
    """Fill a buffer and give it uneven priorities. Returns its operations."""
    envs = len(steps[0]["obs"])
    stream = itertools.cycle(list(map(peer.wrap, steps)))
    errors = itertools.cycle(np.random.default_rng(0).random((101, 256)) + 0.01)

    def cycle() -> None:
        peer.add(next(stream))
        peer.update(peer.sample(256), next(errors))

    for turn in range(capacity // envs + 1):
        if turn * envs % 4096:
            peer.add(next(stream))
        else:
            cycle()
    return {
        "add": lambda: peer.add(next(stream)),
        "sample 256": lambda: peer.sample(256),
        "cycle": cycle,
    }


def footprint(name: str, envs: int) -> float:
    steps = script(envs)
    return bytes_per_step(lambda capacity: filled(name, capacity, steps), CAPACITIES[envs])[1]


def main() -> None:
    begin(__doc__)
    for envs, capacity in CAPACITIES.items():
        memory = {name: in_new_process(footprint, name, envs) for name in PEERS}
        calls = {name: filled(name, capacity, script(envs)) for name in PEERS}
        times = {op: in_turn({name: calls[name][op] for name in PEERS}) for op in calls["ours"]}
        rows = [
            [
                name,
                *(t[name] for t in times.values()),
                Ratio(times["cycle"][name] / times["cycle"]["ours"]),
                memory[name],
            ]
            for name in PEERS
        ]
        print_table(
            [f"num_envs={envs}", *(f"{op}, µs" for op in times), "cycle / ours", "bytes a step"],
            rows,
        )


if __name__ == "__main__":
    main()
