"""Checks new rows against all shards, since the one that stores them sees only its own."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence

from ..compat.columns import SCHEMA
from ..core import Data, loose_rows, nests, refusals
from . import columns
from .client import Arguments, ShardClient
from .server import HeldColumns

Layout = tuple[Hashable, str]
"""A group, and the `columns.layout` of some of its new rows."""


class InputChecks:
    """Checks one user's rows against the columns that the shards hold.

    The result is cached, so the shards are asked only when a group's rows come in a new layout.

    Args:
        label: Names a group in messages.
        read: Gives a group's rows as a shard would store them, or None if there are none.
    """

    def __init__(
        self, client: ShardClient, warn: refusals.Warner, label: Callable[[Hashable], str],
        read: Callable[[Hashable, Data], Data | None],
    ) -> None:  # fmt: skip
        self._client, self._warn, self._label, self._read = client, warn, label, read
        self._conversions: dict[Hashable, dict[str, Data]] = collections.defaultdict(dict)
        """By group and incoming layout, the stored columns whose dtypes differ from it."""

    def admit(
        self, pieces: Sequence[tuple[Hashable, Data]], store: Callable[[list[Data]], None]
    ) -> None:
        """Refuse (group, rows) pairs as one buffer would, or `store` them in the dtypes held."""
        rows = [columns.portable(self._label(key), data, self._warn) for key, data in pieces]
        layouts = [(key, columns.layout(data)) for (key, _), data in zip(pieces, rows, strict=True)]
        by_layout = dict(zip(layouts, rows, strict=True)).items()
        new = {(k, own): data for (k, own), data in by_layout if own not in self._conversions[k]}
        found, widened = self._check(new), set()
        for i, (key, layout) in enumerate(layouts):
            if stored := found.get((key, layout)) or self._conversions[key].get(layout):
                rows[i] = columns.converted(self._label(key), rows[i], stored)
                result = {name: dict.__getitem__(rows[i], name) for name in stored}
                if columns.layout(result) != columns.layout(stored):
                    widened.add(key)
        for key in widened:
            self.forget(key)
        store(rows)
        for (key, layout), stored in found.items():
            if key not in widened:
                self._conversions[key][layout] = stored

    def forget(self, key: Hashable) -> None:
        """Drop a group's cached checks, because its stored columns are changing."""
        self._conversions.pop(key, None)

    def _check(self, new: Mapping[Layout, Data]) -> dict[Layout, Data]:
        """For each layout that has rows, the stored columns that have other dtypes."""
        read = {layout: self._read(layout[0], data) for layout, data in new.items()}
        given = {layout: nests.select(data, slice(0)) for layout, data in read.items() if data}
        if not given:
            return {}
        replies, found = self._held_with_room({key: data for (key, _), data in given.items()}), {}
        for (key, layout), data in given.items():
            held = [(reply.columns[key], 0) for reply in replies.values() if key in reply.columns]
            try:
                stored = SCHEMA.merge(held or [(d, 0) for (k, _), d in given.items() if k == key])
            except ValueError as error:
                raise refusals.located(self._label(key), error) from None
            shared = [name for name in stored if name in data]
            checked = {
                name: stored[name] for name in stored if name in data or name in SCHEMA.required
            }
            loose_rows.as_stored(
                SCHEMA, self._label(key), checked, {name: data[name] for name in shared}, 0
            )
            if (data.keys() - stored.keys()) & SCHEMA.required:  # Later rows must have these too.
                self.forget(key)
            found[key, layout] = {
                name: stored[name]
                for name in shared
                if columns.layout({name: stored[name]}) != columns.layout({name: data[name]})
            }
        return found

    def _held_with_room(self, given: Mapping[Hashable, Data]) -> dict[int, HeldColumns]:
        """The columns that each shard holds. It raises if a node has no room for a new group."""
        replies = self._client.call_all("held_columns", list(given))
        while new := _new_groups(given, replies):
            try:
                self._client.call("check_room", _one_for_each_node(replies, new))
                break
            except ValueError:
                # Another user may have brought these groups first, and so taken the disk.
                replies = self._client.call_all("held_columns", list(given))
                if len(_new_groups(given, replies)) == len(new):
                    raise
        return replies


def _one_for_each_node(replies: Mapping[int, HeldColumns], kinds: list[Data]) -> Arguments:
    """The request to check the room for `kinds`, for one shard on each node."""
    nodes = collections.defaultdict(list)
    for index, reply in replies.items():
        nodes[reply.node].append(index)
    return {indexes[0]: (len(indexes), kinds) for indexes in nodes.values()}


def _new_groups(given: Mapping[Hashable, Data], replies: Mapping[int, HeldColumns]) -> list[Data]:
    held = {key for reply in replies.values() for key in reply.columns}
    return [data for key, data in given.items() if key not in held]
