"""The inner loops of drawing, admitting and updating items. An item's mass is p ** alpha."""

import numpy as np

from ..common.kernel import kernel, prefetch
from ..common.nests import Array
from . import tree

_MIN_PRIORITY = 1e-12  # Keeps an item drawable where eps is 0.
_MIN_MASS, MOST_MASS = 1e-140, 1e140  # Sums and ratios of masses stay finite.
_BLOCK = 4096  # How many changed leaves are passed to `tree.refresh` at a time.


@kernel
def combined_error(largest: float, mean: float) -> float:
    """One error for an item that has several: 0.9 times their maximum and 0.1 times their mean."""
    return largest - 0.1 * (largest - mean)


@kernel
def _mass(priority: float, alpha: float) -> float:
    return float(min(max(priority**alpha, _MIN_MASS), MOST_MASS))


@kernel
def mean_age(ids: Array, tail: int) -> float:
    return float(tail - 1 - ids.sum() / len(ids)) if len(ids) else 0.0


@kernel
def draw_evenly(numbers: Array, ids: Array, head: int, tail: int) -> float:
    """As `draw`. A kernel that fills arrays is called sooner than one that returns them."""
    for i in range(len(ids)):
        ids[i], numbers[i] = min(head + int(numbers[i] * (tail - head)), tail - 1), 1.0
    return mean_age(ids, tail)


@kernel
def draw(
    nodes: Array, levels: Array, numbers: Array, ids: Array, head: int, tail: int, size: int
) -> float:
    """Draw `ids` with uniform `numbers`, which become the weights before beta. Returns the age."""
    slots = tree.descend(nodes, levels, numbers)
    least, oldest = tree.smallest(nodes, levels), head % size
    for i, slot in enumerate(slots):
        numbers[i] = least / nodes[slot]
        ids[i] = head + slot - oldest + (size if slot < oldest else 0)
    return mean_age(ids, tail)


@kernel
def advance(
    nodes: Array, levels: Array, priorities: Array, given: Array,
    old_head: int, old_tail: int, head: int, tail: int,
    alpha: float, floor: float, default: float,
) -> None:  # fmt: skip
    """Evict items from the sum tree and add new ones. See `Selector.advance`."""
    size = len(priorities)
    # An evicted item's leaf need not be cleared if a new item overwrites it. That cannot be relied
    # on if some new items are evicted at once (head > old_tail), since those are never written.
    overwritten_before = tail - size if head <= old_tail else old_head
    cleared = range(max(old_head, overwritten_before), min(head, old_tail))
    admitted = range(max(old_tail, head), tail)
    changed = np.empty(min(len(cleared) + len(admitted), _BLOCK), np.int64)
    count = 0
    for item in cleared:
        changed[count] = item % size
        nodes[changed[count]] = 0.0
        count += 1
        if count == _BLOCK:
            tree.refresh(nodes, levels, changed)
            count = 0
    last, mass = -1.0, 0.0
    slot = admitted.start % max(size, 1) - 1
    for item in admitted:
        priority = given[item - old_tail] if len(given) else np.nan
        priority = default if np.isnan(priority) else max(priority, floor, _MIN_PRIORITY)
        if priority != last:
            last, mass = priority, _mass(priority, alpha)
        slot = slot + 1 if slot + 1 < size else 0
        if item == admitted.start or slot % tree.FAN == 0:  # One leaf stands for its siblings.
            if count == _BLOCK:
                tree.refresh(nodes, levels, changed)
                count = 0
            changed[count] = slot
            count += 1
        priorities[slot], nodes[slot] = priority, mass
    tree.refresh(nodes, levels, changed[:count])


@kernel
def update(
    nodes: Array, levels: Array, priorities: Array, ids: Array, errors: Array,
    head: int, alpha: float, eps: float,
) -> tuple[int, float]:  # fmt: skip
    """Set priorities from TD errors, combining the errors of an id that occurs several times.

    Returns how many errors were dropped because their item was evicted, and the largest priority
    that was set.
    """
    size = len(priorities)
    slots, oldest = np.empty(len(ids), np.int64), head % size
    for i in range(len(ids)):
        slot = oldest + max(ids[i] - head, 0)
        slots[i] = slot - size if slot >= size else slot
        prefetch(priorities, slots[i])
        tree.prefetch_above(nodes, levels, slots[i])
    # Each distinct item gets a row in `tally`: the (maximum, mean, count) of its errors. To find
    # that row without a hash table, the item's priority is temporarily set to -1 - row.
    tally = np.zeros((len(ids), 3))
    items = dropped = 0
    for i in range(len(ids)):
        if ids[i] < head:
            dropped += 1
            continue
        slot, error = slots[i], abs(errors[i])
        if priorities[slot] >= 0.0:
            priorities[slot], slots[items] = -1.0 - items, slot
            items += 1
        row = int(-1.0 - priorities[slot])
        tally[row, 0] = max(tally[row, 0], error)
        tally[row, 2] += 1.0
        tally[row, 1] += (error - tally[row, 1]) / tally[row, 2]
    largest = last = mass = 0.0
    for row in range(items):
        priority = max(combined_error(tally[row, 0], tally[row, 1]) + eps, _MIN_PRIORITY)
        if priority != last:  # The steps of a sequence share theirs.
            last, mass, largest = priority, _mass(priority, alpha), max(largest, priority)
        priorities[slots[row]], nodes[slots[row]] = priority, mass
    tree.refresh(nodes, levels, slots[:items])
    return dropped, largest
