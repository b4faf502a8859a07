"""Combines the TD errors of policies that share an item, even if they come in separate calls."""

from collections.abc import Hashable, Mapping

import numpy as np

from ..common.dumps import Dump, Stream
from ..common.kernel import kernel
from ..common.nests import Array
from .masses import combined_error
from .selector import Selector

PATIENCE = 16
"""An item's errors are forgotten once more than this many samples pass without a new one."""

# Item records and policy records are rows of floats, sorted by item id. Both start with the id
# and the time of the last update: the sample count, and the number of the call of `apply`.
_ID, _SAMPLE, _CALL = range(3)
# An item record goes on with two tallies: of the errors since the latest sample, and of earlier
# ones. A tally has the call of its first error, and the absolute errors' maximum, mean and count.
_RECENT, _EARLIER = 3, 7
_FIRST_CALL, _MAX, _MEAN, _COUNT = range(4)
_POLICY_WIDTH, _ITEM_WIDTH = 3, 11


class PendingErrors:
    """Remembers recent TD errors, so that an item's priority reflects all of its policies.

    Where policies share an item, each sends its own errors for it, possibly in separate calls. An
    update does not say which sample it is for, and a learner may be several samples behind. So an
    item's errors accumulate until some policy sends errors for that item a second time. The tally
    that holds that policy's previous errors is then discarded, along with any older tally.
    """

    def __init__(self) -> None:
        self.samples = 0
        """How many samples have been drawn. The table increments it."""
        self._calls = 0
        self._items = np.empty((0, _ITEM_WIDTH))
        self._policies: dict[Hashable, Array] = {}
        """When each policy last updated each item. The least recently active policy is first."""

    def apply(self, selector: Selector, updates: Mapping[Hashable, tuple[Array, Array]]) -> None:
        """Set the priorities of the items in `updates` from their new and remembered errors."""
        if updates:
            selector.update(*self._record(updates))

    def dump(self) -> Dump:
        return {
            "counts": [self.samples, self._calls],
            "items": Stream.of(self._items),
            "policies": [{"key": k, "items": Stream.of(v)} for k, v in self._policies.items()],
        }

    @classmethod
    def restored(cls, dump: Dump) -> "PendingErrors":
        pending = cls()
        pending.samples, pending._calls = map(int, dump["counts"])
        pending._items = _read_records(dump["items"], _ITEM_WIDTH)
        for node in dump["policies"]:
            pending._policies[node["key"]] = _read_records(node["items"], _POLICY_WIDTH)
        return pending

    def _record(self, updates: Mapping[Hashable, tuple[Array, Array]]) -> tuple[Array, Array]:
        """Note the errors. Returns their ids, and for each its item's combined error."""
        self._calls += 1
        now = self.samples, self._calls
        ids, errors = map(np.concatenate, zip(*updates.values(), strict=True))
        self._items, places = _merged(self._items, ids, ids.argsort(), self.samples)
        previous_calls = []
        for policy, (policy_ids, _) in updates.items():
            records = self._policies.pop(policy, np.empty((0, _POLICY_WIDTH)))
            self._policies[policy], policy_places = _merged(
                records, policy_ids, policy_ids.argsort(), self.samples
            )
            previous_calls.append(_mark_updated(self._policies[policy], policy_places, *now))
        for idle in self._idle_policies():
            del self._policies[idle]
        return ids, _combine(self._items, places, np.concatenate(previous_calls), errors, *now)

    def _idle_policies(self) -> list[Hashable]:
        idle = []
        for policy, records in self._policies.items():
            if records[:, _SAMPLE].max(initial=-np.inf) >= self.samples - PATIENCE:
                break
            idle.append(policy)
        return idle


def _read_records(stream: Stream, width: int) -> Array:
    records = stream.read()
    well_formed = records.dtype == np.float64 and records.shape[1:] == (width,)
    if not (well_formed and np.isfinite(records).all() and records.min(initial=0) >= 0):
        raise ValueError("the pending errors are malformed")
    return records


@kernel
def _merged(records: Array, ids: Array, order: Array, sample: int) -> tuple[Array, Array]:
    """Drop expired records, and insert blank ones for new `ids`. `order` sorts `ids`.

    Returns the new records, and the index of each id's record.
    """
    merged, places = np.zeros((len(records) + len(ids), records.shape[1])), np.empty_like(ids)
    size = old = new = 0
    while old < len(records) or new < len(ids):
        if new == len(ids) or (old < len(records) and records[old, _ID] <= ids[order[new]]):
            if records[old, _SAMPLE] >= sample - PATIENCE:
                for field in range(records.shape[1]):
                    merged[size, field] = records[old, field]
                size += 1
            old += 1
        else:
            if not size or merged[size - 1, _ID] != ids[order[new]]:
                merged[size, _ID] = ids[order[new]]
                size += 1
            places[order[new]] = size - 1
            new += 1
    return merged[:size], places


@kernel
def _mark_updated(records: Array, places: Array, sample: int, call: int) -> Array:
    """Set the records' time of update. Returns the call that last updated each, or 0."""
    before = np.empty(len(places))
    for i in range(len(places)):
        before[i] = records[places[i], _CALL]
    for place in places:
        records[place, _SAMPLE], records[place, _CALL] = sample, call
    return before


@kernel
def _add_to_tally(
    tally: Array, first_call: float, largest: float, mean: float, count: float
) -> None:
    if count:
        if not tally[_COUNT]:
            tally[_FIRST_CALL] = first_call
        tally[_MAX] = max(tally[_MAX], largest)
        tally[_COUNT] += count
        tally[_MEAN] += (mean - tally[_MEAN]) / (tally[_COUNT] / count)


@kernel
def _combine(
    items: Array, places: Array, previous_calls: Array, errors: Array, sample: int, call: int
) -> Array:
    """Discard superseded tallies and add `errors`. Returns each one's item's combined error.

    `previous_calls` has, for each error, the call in which its policy last updated that item, or 0.
    """
    for i in range(len(places)):
        record = items[places[i]]
        recent, earlier = record[_RECENT:_EARLIER], record[_EARLIER:]
        if record[_SAMPLE] != sample:
            _add_to_tally(earlier, recent[_FIRST_CALL], recent[_MAX], recent[_MEAN], recent[_COUNT])
            recent[:] = 0.0
        record[_SAMPLE], record[_CALL] = sample, call
        if 0 < recent[_FIRST_CALL] <= previous_calls[i]:
            record[_RECENT:] = 0.0
        elif 0 < earlier[_FIRST_CALL] <= previous_calls[i]:
            earlier[:] = 0.0
    for i in range(len(places)):
        _add_to_tally(items[places[i], _RECENT:_EARLIER], call, abs(errors[i]), abs(errors[i]), 1.0)
    combined, both = np.empty(len(places)), np.empty(_EARLIER - _RECENT)
    for i in range(len(places)):
        recent, earlier = items[places[i], _RECENT:_EARLIER], items[places[i], _EARLIER:]
        for field in range(len(both)):
            both[field] = earlier[field]
        _add_to_tally(both, recent[_FIRST_CALL], recent[_MAX], recent[_MEAN], recent[_COUNT])
        combined[i] = combined_error(both[_MAX], both[_MEAN])
    return combined
