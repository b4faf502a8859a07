"""Stores a batch: each policy's rows are cut into items, and all are staged before any is kept."""

from collections.abc import Hashable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from ..compat.columns import SCHEMA
from ..compat.replay_options import given_weight
from ..core import Data, Items, Table, nests, refusals
from .backend import BatchBackend
from .cutting import as_items, cut, episode_pieces
from .lockstep import cut_lockstep
from .policy_rows import BEGINS, PolicyRows, as_multi_agent, label, read_policy_rows, row_weights
from .policy_store import PolicyStore
from .settings import ALL_POLICIES, Settings

_SHORT_ADDS_TO_WARN = 10  # This many too short batches in a row cause a warning.


def add(backend: BatchBackend, batch: Any, weight: Any) -> None:
    with backend.guard:
        start = perf_counter()
        batch = as_multi_agent(batch)
        by_policy = read_policy_rows(batch, backend.factory.warn)
        if not by_policy:
            return
        try:
            added = batch.count
            if backend.settings.lockstep:
                added = _add_lockstep(backend, by_policy, weight)
            elif weight is not None or not _add_single_steps(backend, by_policy):
                _add_independent(backend, by_policy, weight)
        except BaseException:
            backend.factory.abandon()
            raise
        backend.env_steps += int(added)
        backend.add_timer.append(perf_counter() - start)


def add_items(backend: BatchBackend, key: Hashable, items: Items) -> Table:
    """Store items that have been cut already. Returns their table."""
    with backend.guard:
        store = backend.store_or_new(key)
        try:
            store.table.add(items)
        except BaseException:
            backend.factory.abandon()
            raise
        backend.stores[key] = store
        return store.table


def weighted(settings: Settings, key: Hashable, items: Items, weight: Any) -> Items:
    """`items` with the priority that `add`'s `weight` gives them."""
    if settings.priority_rule is None:
        return items
    for rows in items.by_group.values():
        _drop_sample_columns(rows.data)
    try:
        priority = given_weight(weight, key)
    except ValueError as error:
        raise refusals.located(label(key), error) from None
    return items if priority is None else items._replace(priorities=np.full(items.number, priority))


def _add_single_steps(backend: BatchBackend, by_policy: dict[Hashable, PolicyRows]) -> bool:
    """The fast path for single steps of one known policy. Returns False if it does not apply."""
    if len(by_policy) > 1 or not backend.settings.single_steps:
        return False
    ((policy_id, rows),) = by_policy.items()
    store, data, priorities = backend.stores.get(policy_id), rows.data, None
    if store is None or BEGINS in data:
        return False
    if backend.settings.priority_rule is not None:
        try:
            priorities = row_weights(rows)
        except ValueError as error:
            raise refusals.located(label(policy_id), error) from None
        _drop_sample_columns(data)
    store.table.add_rows(policy_id, data, rows.rows, priorities)
    return True


def _add_lockstep(backend: BatchBackend, by_policy: dict[Hashable, PolicyRows], weight: Any) -> int:
    settings = backend.settings
    if isinstance(weight, Mapping):
        raise ValueError("weight must be one number in lockstep mode, got a dict")
    limit = 2**62 if settings.storage_unit == "fragments" else settings.replay_sequence_length
    prioritized = settings.priority_rule is not None
    items = cut_lockstep(by_policy, limit, prioritized, backend.factory.warn)
    steps = items.number if items.steps is None else int(items.steps.sum())
    _warn_of_short_batches(backend, steps)
    add_items(backend, ALL_POLICIES, weighted(settings, ALL_POLICIES, items, weight))
    return steps


def _add_independent(
    backend: BatchBackend, by_policy: dict[Hashable, PolicyRows], weight: Any
) -> None:
    settings, factory, plans = backend.settings, backend.factory, []
    if not backend.stores:
        factory.check_room(settings.capacity, [rows.data for rows in by_policy.values()])
    for policy_id, rows in by_policy.items():
        store, progress = backend.store_or_new(policy_id), None
        try:
            if settings.storage_unit == "episodes":
                progress, items = _whole_episodes(backend, store, rows)
            else:
                items = cut(policy_id, rows, settings, factory.warn)
        except ValueError as error:
            raise refusals.located(label(policy_id), error) from None
        staged = store.table.stage(weighted(settings, policy_id, items, weight))
        plans.append((store, progress, staged))
    if settings.replay_sequence_length > 1:
        _warn_of_short_batches(backend, max(rows.rows for rows in by_policy.values()))
    for store, progress, staged in plans:
        store.table.commit(staged)
        if progress is not None:
            store.unfinished.commit(progress)
        backend.stores[store.key] = store


def _whole_episodes(
    backend: BatchBackend, store: PolicyStore, rows: PolicyRows
) -> tuple[Any, Items]:
    """Stage `rows` in the unfinished episodes. Returns that and the completed episodes' items."""
    if backend.settings.priority_rule is not None:
        row_weights(rows)  # Refuse bad weights now, not when the episode ends.
    progress = store.unfinished.stage(episode_pieces(rows), backend.factory.warn)
    lengths = np.array([length for _, length in progress.finished], np.int64)
    # With no episode finished, the table still checks the columns.
    data = SCHEMA.concatenate([*progress.finished, (nests.select(rows.data, slice(0)), 0)])
    whole = PolicyRows(data, int(lengths.sum()))
    return progress, as_items(store.key, whole, lengths, backend.settings)


def _warn_of_short_batches(backend: BatchBackend, longest: int) -> None:
    length = backend.settings.replay_sequence_length
    short = longest < length and backend.settings.storage_unit in ("timesteps", "sequences")
    backend.short_adds = backend.short_adds + 1 if short else 0
    if backend.short_adds == _SHORT_ADDS_TO_WARN:
        backend.factory.warn(
            "short",
            f"Batches keep arriving with fewer steps than replay_sequence_length, {length}. "
            f"No item spans two batches: set rollout_fragment_length to at least {length}.",
        )


def _drop_sample_columns(data: Data) -> None:
    """Prioritized samples get fresh weights and ids, so none are stored."""
    data.pop("weights", None)
    data.pop("batch_indexes", None)
