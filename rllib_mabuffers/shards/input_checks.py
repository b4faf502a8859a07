"""Checks a new batch against all shards, since the one that stores it sees only its own rows."""

import collections
from collections.abc import Callable, Hashable, Mapping

from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..batches.policy_rows import label, read_policy_rows
from ..compat.columns import SCHEMA
from ..core import Data, loose_rows, nests, refusals
from . import columns
from .client import Arguments, ShardClient
from .server import HeldColumns


class InputChecks:
    """Checks one user's batches against the columns that the shards hold.

    The result is cached, so the shards are asked only when a policy's rows come in a new layout.
    """

    def __init__(self, client: ShardClient, warn: refusals.Warner) -> None:
        self._client, self._warn = client, warn
        self._conversions: dict[Hashable, dict[str, Data]] = collections.defaultdict(dict)
        """By policy and incoming layout, the stored columns whose dtypes differ from it."""

    def admit(self, batch: MultiAgentBatch, store: Callable[[MultiAgentBatch], None]) -> None:
        """Refuse `batch` as one buffer would, or `store` it in the dtypes of the rows held."""
        batches = {
            key: columns.portable(key, rows, self._warn)
            for key, rows in batch.policy_batches.items()
        }
        layouts = {key: columns.layout(rows) for key, rows in batches.items()}
        new = {k: rows for k, rows in batches.items() if layouts[k] not in self._conversions[k]}
        found = self._check(MultiAgentBatch(new, batch.count)) if new else {}
        for key, rows in batches.items():
            if stored := found.get(key) or self._conversions[key].get(layouts[key]):
                batches[key] = columns.converted(key, rows, stored)
                result = {name: dict.__getitem__(batches[key], name) for name in stored}
                if columns.layout(result) != columns.layout(stored):  # A column is being widened.
                    self.forget(key)
                    found.pop(key, None)
        store(MultiAgentBatch(batches, batch.count))
        for key, stored in found.items():
            self._conversions[key][layouts[key]] = stored

    def forget(self, policy_id: Hashable) -> None:
        """Drop a policy's cached checks, because its stored columns are changing."""
        self._conversions.pop(policy_id, None)

    def _check(self, batch: MultiAgentBatch) -> dict[Hashable, Data]:
        """For each policy with rows in `batch`, the stored columns that have other dtypes."""
        if not (by_policy := read_policy_rows(batch, self._warn)):
            return {}
        given = {key: nests.select(rows.data, slice(0)) for key, rows in by_policy.items()}
        replies, found = self._held_with_room(given), {}
        for key, data in given.items():
            held = [(reply.columns[key], 0) for reply in replies.values() if key in reply.columns]
            stored = SCHEMA.merge(held) if held else data
            shared = [name for name in stored if name in data]
            checked = {
                name: stored[name] for name in stored if name in data or name in SCHEMA.required
            }
            loose_rows.as_stored(
                SCHEMA, label(key), checked, {name: data[name] for name in shared}, 0
            )
            if (
                data.keys() - stored.keys()
            ) & SCHEMA.required:  # Later batches must have these too.
                self.forget(key)
            found[key] = {
                name: stored[name]
                for name in shared
                if columns.layout({name: stored[name]}) != columns.layout({name: data[name]})
            }
        return found

    def _held_with_room(self, given: Mapping[Hashable, Data]) -> dict[int, HeldColumns]:
        """The columns that each shard holds. It raises if a node has no room for a new policy."""
        replies = self._client.call_all("held_columns", list(given))
        while new := _new_policies(given, replies):
            try:
                self._client.call("check_room", _one_for_each_node(replies, new))
                break
            except ValueError:
                # Another user may have brought these policies first, and so taken the disk.
                replies = self._client.call_all("held_columns", list(given))
                if len(_new_policies(given, replies)) == len(new):
                    raise
        return replies


def _one_for_each_node(replies: Mapping[int, HeldColumns], kinds: list[Data]) -> Arguments:
    """The request to check the room for `kinds`, for one shard on each node."""
    nodes = collections.defaultdict(list)
    for index, reply in replies.items():
        nodes[reply.node].append(index)
    return {indexes[0]: (len(indexes), kinds) for indexes in nodes.values()}


def _new_policies(given: Mapping[Hashable, Data], replies: Mapping[int, HeldColumns]) -> list[Data]:
    held = {key for reply in replies.values() for key in reply.columns}
    return [data for key, data in given.items() if key not in held]
