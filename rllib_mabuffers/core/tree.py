"""The priority tree: sums for drawing, and minima for importance weights.

It has eight children to a node, so that they fill one cache line, and it is walked level by
level for a whole batch, so that cache misses overlap. A parent is always recomputed from its
children, so sums never drift and do not depend on the order of updates. Zero means empty, in
the minima too, so a new tree needs no initialising.

`nodes` holds each level's sums from ``levels[i]`` on, leaves first. The minima of the levels
above the leaves follow from ``levels[-1]`` on.
"""

import numpy as np

from .data import Array
from .kernel import kernel, prefetch
from .memory import allocate

_FAN = 8


def new_tree(size: int) -> tuple[Array, Array]:
    """(nodes, levels) of an empty tree with at least `size` leaves."""
    levels = [0]
    while True:
        size = max(1, -(-size // _FAN))  # The parents of this level.
        levels.append(levels[-1] + size * _FAN)
        if size == 1:
            break
    levels.append(levels[-1] + _FAN)  # The root has a level to itself.
    return allocate((2 * levels[-1] - levels[1],), np.float64), np.array(levels, np.int64)


@kernel
def total(nodes: Array, levels: Array) -> float:
    """The sum of all leaves."""
    return float(nodes[levels[-2]])


@kernel
def smallest(nodes: Array, levels: Array) -> float:
    """The smallest leaf that is not empty."""
    return float(nodes[levels[-2] + levels[-1] - levels[1]])


@kernel
def refresh(nodes: Array, levels: Array, changed: Array) -> None:
    """Recompute what lies above the leaves `changed`, which is used up. O(n log size)."""
    to_minima = levels[-1] - levels[1]
    count = len(changed)
    for level in range(len(levels) - 2):
        sums = levels[level]
        minima = sums + to_minima if level else sums
        above = levels[level + 1]
        if (above - sums) // _FAN <= count:  # Fewer parents than changes: do each once.
            count = (above - sums) // _FAN
            for i in range(count):
                changed[i] = i * _FAN
        done = 0
        for i in range(count):
            parent = changed[i] >> 3
            if done and changed[done - 1] == parent:
                continue
            changed[done] = parent
            done += 1
            mass, least = 0.0, np.inf
            for child in range(_FAN):
                mass += nodes[np.uint64(sums + parent * _FAN + child)]
                value = nodes[np.uint64(minima + parent * _FAN + child)]
                least = min(least, value if value > 0.0 else np.inf)
            nodes[above + parent] = mass
            nodes[above + to_minima + parent] = least if mass > 0.0 else 0.0
        count = done


@kernel
def descend(nodes: Array, levels: Array, uniforms: Array) -> Array:
    """The leaf that each number in [0, 1) falls on, never an empty one. O(n log size)."""
    rest = uniforms * total(nodes, levels)
    found = np.zeros(len(uniforms), np.int64)
    for level in range(len(levels) - 3, -1, -1):
        here, below = levels[level], levels[max(level - 1, 0)]
        for i in range(len(found)):
            first = here + found[i] * _FAN
            target = rest[i]
            child, running, passed = 0, 0.0, 0.0
            for sibling in range(_FAN - 1):
                running += nodes[np.uint64(first + sibling)]
                child += running <= target
                passed = running if running <= target else passed
            while nodes[first + child] == 0.0 and child:  # Rounding ran past the last child.
                child -= 1
            rest[i] = target - passed
            found[i] = found[i] * _FAN + child
            if level:
                prefetch(nodes, below + found[i] * _FAN)
    return found
