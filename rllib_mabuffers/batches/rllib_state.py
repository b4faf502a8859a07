"""Converts the contents of RLlib's own batch buffers.

Those keep a list of small batches, called entries here. Each entry becomes one item.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..compat.buffer_states import stored_entries
from ..core import ColumnFactory, Dump, GroupRows, Items, refusals
from .adding import weighted
from .backend import BatchBackend
from .lockstep import cut_lockstep
from .policy_rows import BEGINS, REAL, as_multi_agent, label, read_policy_rows
from .policy_store import PolicyStore
from .settings import ALL_POLICIES, Settings


def entry_as_items(
    key: Hashable, entry: Any, settings: Settings, warn: refusals.Warner
) -> Items | None:
    """One entry of an underlying buffer as one item, or None if it has no rows."""
    if (key == ALL_POLICIES) != settings.lockstep:
        raise ValueError(
            f"{label(key)} is not of a buffer with replay_mode={settings.replay_mode!r}"
        )
    if not (by_policy := read_policy_rows(as_multi_agent(entry), warn)):
        return None
    if settings.lockstep:
        return cut_lockstep(by_policy, 2**62, False, warn)
    if len(by_policy) > 1:
        raise ValueError(
            f"{label(key)}: expected one policy's rows, got those of {list(by_policy)}"
        )
    ((data, rows, _),) = by_policy.values()
    if settings.storage_unit == "sequences":
        if rows > settings.replay_sequence_length:
            raise ValueError(f"{label(key)}: an entry is longer than replay_sequence_length")
        data.pop(BEGINS, None)
        data[REAL] = np.ones(rows, bool)
    lengths = np.array([rows])
    return Items(1, {key: GroupRows(data, rows, lengths)}, lengths)


def converted_store(
    key: Hashable, state: Mapping[str, Any], settings: Settings, factory: ColumnFactory
) -> PolicyStore:
    """The state of one of RLlib's underlying buffers, as a store of ours."""
    store = PolicyStore(key, settings, factory)
    for entry, priority in stored_entries(state, settings.alpha):
        if (items := entry_as_items(key, entry, settings, factory.warn)) is not None:
            store.table.add(weighted(settings, key, items, priority))
    store.table.sampled_steps = int(state["sampled_count"])
    store.table.largest_priority = float(state.get("max_priority", 1.0))
    return store


def converted_dump(backend: BatchBackend, state: Mapping[str, Any]) -> Dump:
    """The state of one of RLlib's multi-agent buffers, as a dump for `backend`."""
    policies, fresh, factory = [], {}, backend.new_factory()
    for key, node in state["replay_buffers"].items():
        store = converted_store(key, node, backend.settings, factory)
        if len(store.table):
            policies.append(store.dump())
            pending = state.get("last_added_batches", {}).get(key, ())
            fresh[key] = [store.table.ids.stop - len(pending)] if pending else []
    theirs = {"num_added": state["num_added"], "last_added_batches": fresh}
    with backend.guard.lock:
        return backend.dump() | theirs | {"policies": policies, "frames": factory.dump()}
