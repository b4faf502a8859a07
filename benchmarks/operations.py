"""Add, sample and update on full prioritized buffers: ours beside its peers, in turn."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .common.measure import bytes_per_step, in_new_process, in_turn
from .common.peers import PEERS, filled, make_rows
from .common.plots import plot
from .common.report import Ratio, begin, print_table

CAPACITY = 2**20


def operations(peer: Any) -> dict[str, Callable[[], object]]:
    one, many = peer.wrap(make_rows(1)), peer.wrap(make_rows(64))
    # Errors never repeat for an id: a tree may stop early where a value has not changed.
    errors = itertools.cycle(np.random.default_rng(0).random((1009, 256)) + 0.01)
    rounds: list[Any] = []

    def update(count: int) -> None:
        """Each call has other ids, so that the tree is no warmer than in training."""
        if not rounds:  # Drawn late: the timed adds would have evicted earlier ones.
            rounds.extend([0, peer.sample(min(65536, peer.capacity // 8)).copy()])
        start = rounds[0] = (rounds[0] + 256) % len(rounds[1])
        peer.update(rounds[1][start : start + count], next(errors)[:count])

    def cycle() -> None:
        peer.add(many)
        peer.update(peer.sample(256), next(errors))

    return {
        "add 1": lambda: peer.add(one),
        "add 64": lambda: peer.add(many),
        "sample 32": lambda: peer.sample(32),
        "sample 256": lambda: peer.sample(256),
        "update 32": lambda: update(32),
        "update 256": lambda: update(256),
        "cycle": cycle,
    }


def bytes_per_row(name: str) -> float:
    peer, size = bytes_per_step(functools.partial(filled, name), CAPACITY)
    return size * CAPACITY / peer.capacity  # RLlib's is smaller than asked for.


def draw(figures: dict[str, dict[str, float]]) -> None:
    with plot("operations", (9, 3.8)) as figure:
        axes = figure.subplots()
        for offset, name in enumerate(PEERS):
            heights = [values.get(name, np.nan) for values in figures.values()]
            axes.bar(np.arange(len(figures)) + 0.16 * (offset - 2), heights, 0.16, label=name)
        axes.set_xticks(range(len(figures)), list(figures))
        axes.set(yscale="log", ylabel="microseconds a call (lower is better)")
        axes.legend(ncols=len(PEERS), loc="upper left", frameon=False)
        axes.margins(y=0.12)


def main() -> None:
    begin(__doc__)
    memory = {name: in_new_process(bytes_per_row, name) for name in PEERS}
    calls = {name: operations(filled(name, CAPACITY)) for name in PEERS}
    figures = {op: in_turn({name: calls[name][op] for name in PEERS}) for op in calls["ours"]}
    for op in ("update 32", "update 256"):
        del figures[op]["bare NumPy"]
    figures["bytes a row"] = memory
    print("Microseconds a call, and resident bytes a row:\n")
    print_table(["", *figures], [[n, *(f.get(n) for f in figures.values())] for n in PEERS])
    print("As multiples of ours:\n")
    ratios = {
        name: [Ratio(f[name] / f["ours"]) if name in f else None for f in figures.values()]
        for name in list(PEERS)[1:]
    }
    print_table(["", *figures], [[name, *values] for name, values in ratios.items()])
    draw({op: values for op, values in figures.items() if values is not memory})


if __name__ == "__main__":
    main()
