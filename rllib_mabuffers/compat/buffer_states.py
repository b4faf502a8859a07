"""Reads the states of RLlib's own batch buffers."""

from collections.abc import Iterator, Mapping
from typing import Any


def is_rllibs(state: Any) -> bool:
    """Whether `state` is that of one of RLlib's multi-agent buffers, or of an underlying one."""
    marks = {"replay_buffers", "_storage"}
    return (
        isinstance(state, Mapping) and "format_version" not in state and bool(marks & state.keys())
    )


def stored_entries(state: Mapping[str, Any], alpha: float) -> Iterator[tuple[Any, float | None]]:
    """The batches in the state of an underlying buffer, oldest first, with their priorities."""
    entries, tree = state["_storage"], state.get("sum_segment_tree")
    oldest = state["_next_idx"] if state["eviction_started"] else 0
    for slot in [*range(oldest, len(entries)), *range(oldest)]:
        # RLlib saves p ** alpha but not alpha, so it is assumed to be the caller's.
        yield entries[slot], tree[len(tree) // 2 + slot] ** (1 / (alpha or 1)) if tree else None
