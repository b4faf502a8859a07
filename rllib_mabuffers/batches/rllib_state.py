"""Reads the state of RLlib's own batch buffers."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core.common.errors import Warner
from ..core.table import GroupRows, Items
from .lockstep import cut_lockstep
from .policy_rows import BEGINS, REAL, as_multi_agent, label, read_policy_rows
from .settings import ALL_POLICIES, Settings


def is_rllibs(state: Mapping[str, Any]) -> bool:
    return "replay_buffers" in state and "format_version" not in state


def stored_items(
    key: Hashable, state: Mapping[str, Any], settings: Settings, warn: Warner
) -> Iterator[tuple[Items, float | None]]:
    """The entries of one of RLlib's underlying buffers, oldest first, with their priorities."""
    if (key == ALL_POLICIES) != settings.lockstep:
        raise ValueError(f"it is not from a buffer with replay_mode={settings.replay_mode!r}")
    entries, tree = state["_storage"], state.get("sum_segment_tree")
    oldest = state["_next_idx"] if state["eviction_started"] else 0
    for slot in [*range(oldest, len(entries)), *range(oldest)]:
        # RLlib keeps p ** alpha but not alpha, which is taken to be this buffer's.
        priority = tree[len(tree) // 2 + slot] ** (1 / (settings.alpha or 1)) if tree else None
        fragments = read_policy_rows(as_multi_agent(entries[slot]), warn)
        if settings.lockstep:
            yield cut_lockstep(fragments, 2**62, False, warn), priority
            continue
        ((data, rows, _),) = fragments.values()
        if settings.storage_unit == "sequences":
            if rows > settings.replay_sequence_length:
                raise ValueError(f"{label(key)}: an entry is longer than replay_sequence_length")
            data.pop(BEGINS, None)
            data[REAL] = np.ones(rows, bool)
        lengths = np.array([rows])
        yield Items(1, {key: GroupRows(data, rows, lengths)}, lengths), priority
