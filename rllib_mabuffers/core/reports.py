"""Errors for shared items, which policies may report one after another."""

from collections.abc import Hashable, Mapping

import numpy as np

from .data import Array
from .selector import Selector
from .stream import Dump, Stream


class Reports:
    """Remembers each policy's errors since the last sample, to combine them with the others'."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Array, Array]] = {}

    def clear(self) -> None:
        """A new sample was drawn."""
        self._latest.clear()

    def apply(self, selector: Selector, updates: Mapping[Hashable, tuple[Array, Array]]) -> None:
        """Update the items in `updates` from all that has been reported on them."""
        if not updates:
            return
        ids, errors = map(np.concatenate, zip(*updates.values(), strict=True))
        earlier = [report for key, report in self._latest.items() if key not in updates]
        if earlier:
            old_ids, old_errors = map(np.concatenate, zip(*earlier, strict=True))
            again = np.isin(old_ids, ids) & (old_ids >= selector.head)
            ids, errors = np.append(ids, old_ids[again]), np.append(errors, old_errors[again])
        selector.update(ids, errors)
        self._latest.update(updates)

    def dump(self) -> list[Dump]:
        return [
            {"key": key, "ids": Stream.of(ids), "errors": Stream.of(errors)}
            for key, (ids, errors) in self._latest.items()
        ]

    @classmethod
    def restored(cls, dump: list[Dump], issued: int) -> "Reports":
        """The reports in a dump, on items with ids below `issued`."""
        reports, items = cls(), Selector()
        items.advance(0, issued)
        for node in dump:
            checked = items.check_update(node["ids"].read(), node["errors"].read())
            reports._latest[node["key"]] = checked
        return reports
