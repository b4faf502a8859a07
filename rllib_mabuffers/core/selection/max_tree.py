"""A binary tree whose root is the largest priority held.

For a ring of n priorities it has 2n nodes. Node n + s is the leaf of slot s, node i is the parent
of 2i and 2i + 1, and node 1 is the root.
"""

from ..common.kernel import kernel
from ..common.nests import Array


@kernel
def refresh(nodes: Array, priorities: Array, ids: Array, head: int, tail: int) -> None:
    """Update the slots of `ids`. One that holds no id from `head` to `tail` counts as 0."""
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
