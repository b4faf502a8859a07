"""A sum tree for drawing by priority, with a min tree beside it for importance weights.

It has eight children to a node, so that they fill one cache line, and it is walked level by
level for a whole batch, so that cache misses overlap. A parent is always recomputed from its
children, so sums never drift and do not depend on the order of updates. Zero means empty, in
the minima too, so a new tree needs no initialising.

`nodes` holds each level's sums from ``levels[i]`` on, leaves first. The minima of the levels
above the leaves follow from ``levels[-1]`` on.
"""

import numpy as np

from ..common.kernel import kernel, prefetch
from ..common.memory import allocate
from ..common.nests import Array

FAN = 8
_ONE = np.uint64(1)


def new_tree(size: int) -> tuple[Array, Array]:
    """(nodes, levels) of an empty tree with at least `size` leaves."""
    levels = [0]
    while True:
        size = max(1, -(-size // FAN))  # The parents of this level.
        levels.append(levels[-1] + size * FAN)
        if size == 1:
            break
    levels.append(levels[-1] + FAN)  # The root has a level to itself.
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
def prefetch_above(nodes: Array, levels: Array, leaf: int) -> None:
    """Start loading what `refresh` needs for a leaf, and a draw has not loaded already."""
    prefetch(nodes, leaf)
    prefetch(nodes, levels[-1] + leaf // FAN)


@kernel
def _sum_of_four(nodes: Array, first: np.uint64) -> float:
    """The sum of four nodes. Unsigned indexes spare the check for negative ones."""
    third = first + _ONE + _ONE
    return float((nodes[first] + nodes[first + _ONE]) + (nodes[third] + nodes[third + _ONE]))


@kernel
def refresh(nodes: Array, levels: Array, changed: Array) -> None:
    """Recompute the ancestors of the leaves `changed`, and overwrite `changed`. O(n log size)."""
    to_minima = levels[-1] - levels[1]
    count, bits = len(changed), nodes.view(np.uint64)
    for level in range(len(levels) - 2):
        sums = levels[level]
        minima = sums + to_minima if level else sums
        above = levels[level + 1]
        if (above - sums) // FAN <= count:  # Fewer parents than changes: do each once.
            count = (above - sums) // FAN
            for i in range(count):
                changed[i] = i * FAN
        done = 0
        for i in range(count):
            parent = changed[i] >> 3
            if done and changed[done - 1] == parent:
                continue
            changed[done] = parent
            done += 1
            a, b = np.uint64(sums + parent * FAN), np.uint64(minima + parent * FAN)
            nodes[np.uint64(above + parent)] = _sum_of_four(nodes, a) + _sum_of_four(
                nodes, a + np.uint64(4)
            )
            # Positive floats sort like their bits as unsigned integers. Subtracting 1 wraps an
            # empty node (0) around to the largest integer, so the minimum ignores it.
            least = bits[b] - _ONE
            for child in range(1, FAN):
                least = min(least, bits[b + np.uint64(child)] - _ONE)
            bits[np.uint64(above + to_minima + parent)] = least + _ONE
        count = done


@kernel
def _pick_half(node: np.uint64, target: float, left: float, width: int) -> tuple[np.uint64, float]:
    right = target >= left
    return node + np.uint64(right * width), target - left * right


@kernel
def descend(nodes: Array, levels: Array, uniforms: Array) -> Array:
    """The leaf that each number in [0, 1) falls on, never an empty one. O(n log size)."""
    rest = uniforms * total(nodes, levels)
    found = np.zeros(len(uniforms), np.int64)
    for level in range(len(levels) - 3, -1, -1):
        here, below = levels[level], levels[max(level - 1, 0)]
        for i in range(len(found)):
            first = node = np.uint64(here + found[i] * FAN)
            # Binary search among the eight children, without a branch to mispredict.
            node, target = _pick_half(node, rest[i], _sum_of_four(nodes, node), 4)
            node, target = _pick_half(node, target, nodes[node] + nodes[node + _ONE], 2)
            node, rest[i] = _pick_half(node, target, nodes[node], 1)
            while nodes[node] == 0.0 and node > first:  # Rounding ran past the last child.
                node -= _ONE
            found[i] = np.int64(node) - here
            if level:
                prefetch(nodes, below + found[i] * FAN)
    return found


@kernel
def refresh_maxima(nodes: Array, priorities: Array, ids: Array, head: int, tail: int) -> None:
    """Update the slots of `ids` in a separate, binary tree, whose root is the largest priority.

    For a ring of n priorities it has 2n nodes. Node n + s is the leaf of slot s, and node i is the
    parent of 2i and 2i + 1. A slot that holds no id from `head` to `tail` counts as 0.
    """
    size = len(priorities)
    for item in ids:
        slot = item % size
        node = size + slot
        nodes[node] = priorities[slot] if (item - head) % size < tail - head else 0.0
        while node > 1:
            node //= 2
            largest = max(nodes[2 * node], nodes[2 * node + 1])
            if nodes[node] == largest:
                break
            nodes[node] = largest
