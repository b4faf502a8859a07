"""Describes what is in a dump without restoring it, and so without unpickling."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.factory import ColumnFactory
from ..columns.frames import frame_words
from ..columns.saved_frames import SavedFrames
from ..columns.schema import Schema
from ..common import ring
from ..common.dumps import Dump, Stream
from ..common.nests import PRIVATE, Array
from ..selection.selector import priority_bytes
from ..spans import Spans, steps_taken
from ..trajectories.links import ABOUT, ENDING, EPISODE, LAST, LINKS, OWNER, RUN, STEP


class GroupSummary(NamedTuple):
    key: Hashable
    figures: dict[str, Any]
    values: dict[str, Array]
    """The priorities, rewards and ages."""
    rows: Dump
    row_priorities: Array | None


class TableSummary(NamedTuple):
    capacity: int
    steps: int
    groups_held: list[GroupSummary]


def summarize(
    tables: Sequence[Dump],
    other_rows: Mapping[Hashable, Sequence[Dump]],
    frames: Sequence[Any],
    reward: str,
) -> list[TableSummary]:
    """Summarize one buffer's tables. `other_rows` has each group's rows outside its table."""
    inside = (group["rows"] for table in tables for group in table["groups"])
    sizes = _Footprint([*inside, *(rows for more in other_rows.values() for rows in more)], frames)
    summaries = []
    for table in tables:
        clock, held = _spans(table, table["clock"]), []
        groups = [g for g in table["groups"] if g["rows"]["tail"] > g["rows"]["head"]]
        for group in groups:
            spans = _spans(table, group["spans"])
            size = sum(map(sizes.of_rows, [group["rows"], *other_rows.get(group["key"], ())]))
            size += sizes.of_selector(group["selector"])
            figures = {
                "rows": spans.tail - spans.start(spans.oldest),
                "items": len(spans),
                "capacity": table["capacity"],
                "fill": steps_taken(spans, clock) / table["capacity"],
                "bytes": size + sizes.of_selector(table["selector"]) // len(groups),
                "columns": {
                    path: _layout(column) | {"bytes": sizes.of_column(column)}
                    for path, column in leaf_columns(group["rows"])
                    if not path.startswith(PRIVATE)
                },
            }
            values = _values(table, group, spans, clock, reward)
            by_row = values.get("priorities")
            if by_row is not None and "priorities" in table["selector"]:
                by_row = by_row.repeat(spans.bounds(spans.taking())[1])
            held.append(GroupSummary(group["key"], figures, values, group["rows"], by_row))
        summaries.append(TableSummary(table["capacity"], steps_taken(clock, clock), held))
    return summaries


class RunFacts(NamedTuple):
    """For each of a group's rows, oldest first."""

    runs: Array
    episodes: Array
    steps: Array
    endings: Array
    """The ending bits on a run's last row, and elsewhere 0."""
    end_slots: Array
    """On a run's last row, the index of its end among the runs' ends. Elsewhere -1."""
    owners: Array
    """The index of the row's agent among the dump's agents."""


def run_facts(rows: Dump, ends: Dump) -> RunFacts:
    links, about = rows["columns"][LINKS]["values"].read(), ends["columns"][ABOUT]["values"].read()
    runs = links[:, RUN]
    is_last = about[runs, LAST] == np.arange(rows["head"], rows["tail"])
    endings, end_slots = about[runs, ENDING] * is_last, np.where(is_last, runs, -1)
    episodes, owners = about[runs, EPISODE], about[runs, OWNER]
    return RunFacts(runs, episodes, links[:, STEP], endings, end_slots, owners)


def non_finite_counts(column: Dump, frames: Sequence[Any]) -> Array | None:
    """How many NaNs and infinities each row has. None for a column that cannot have any."""
    if column["kind"] == "array" and column["values"].dtype.kind in "fc":
        return _counts(column["values"], column["values"].dtype)
    if column["kind"] != "frames" or (dtype := np.dtype(column["dtype"])).kind != "f":
        return None
    # A delta cannot be read without its key frame, so this column's frames are restored.
    factory, rows = ColumnFactory(Schema()), len(column["numbers"])
    if not rows:
        return None
    with factory.restoring(list(frames)):
        restored = factory.restored_frames(column, rows, 0)
    like = restored.take(np.arange(1))
    chunks = [np.r_[segment] for segment in ring.chunks([slice(0, rows)], like.nbytes)]
    return _counts(Stream(dtype, like.shape, lambda: map(restored.take, chunks)), dtype)


def leaf_columns(rows: Dump) -> Iterator[tuple[str, Dump]]:
    """The columns in a dump of rows, with those of Dict and Tuple members under dotted names."""

    def leaves(path: str, column: Dump) -> Iterator[tuple[str, Dump]]:
        if "members" not in column:
            yield path, column
        for key, member in column.get("members", ()):
            yield from leaves(f"{path}.{key}", member)

    for name, column in rows["columns"].items():
        yield from leaves(name, column)


class _Footprint:
    """Computes the in-memory size of a dump's columns, rows and priorities.

    It needs the dumps of all of a buffer's rows, because the cost of a frame is shared among them.
    """

    def __init__(self, all_rows: Iterable[Dump], frames: Iterable[Any]) -> None:
        numbers: dict[int, list[Array]] = defaultdict(list)
        for rows in all_rows:
            for _, column in leaf_columns(rows):
                if column["kind"] == "frames":
                    numbers[_words(column)].append(column["numbers"].read())
        pools = map(SavedFrames, frames)
        self._frame_costs = {pool.words: pool.bytes_per_use(numbers[pool.words]) for pool in pools}

    def of_column(self, column: Dump) -> int:
        if column["kind"] == "frames":
            uses = column["numbers"].shape[0] * column["numbers"].shape[1]
            return int(column["numbers"].nbytes + uses * self._frame_costs.get(_words(column), 0))
        return sum(entry.nbytes for entry in column.values() if isinstance(entry, Stream))

    def of_rows(self, rows: Dump) -> int:
        return sum(self.of_column(column) for _, column in leaf_columns(rows))

    def of_selector(self, selector: Dump) -> int:
        return priority_bytes(len(selector.get("priorities", ())))


def _words(column: Dump) -> int:
    like = np.empty((0, *column["shape"]), column["dtype"])
    return frame_words(like, column["numbers"].shape[1])


def _spans(table: Dump, spans: Dump) -> Spans:
    return Spans.restored(spans, table["selector"]["head"], table["selector"]["tail"])


def _values(table: Dump, group: Dump, spans: Spans, clock: Spans, reward: str) -> dict[str, Array]:
    values, items = {}, spans.taking()
    if "priorities" in group["selector"]:
        values["priorities"] = group["selector"]["priorities"].read()
    if "priorities" in table["selector"]:
        values["priorities"] = table["selector"]["priorities"].read()[items - clock.oldest]
    rewards = group["rows"]["columns"].get(reward, {}).get("values")
    if rewards is not None and rewards.dtype.kind in "biuf":
        values[reward] = rewards.read().astype(np.float64).ravel()
    values["ages"] = (clock.tail - np.add(*clock.bounds(items))).repeat(spans.bounds(items)[1])
    return values


def _layout(column: Dump) -> dict[str, Any]:
    if column["kind"] == "array":
        return {"dtype": str(column["values"].dtype), "shape": list(column["values"].shape[1:])}
    return {"dtype": str(np.dtype(column.get("dtype", object))), "shape": column["shape"]}


def _counts(values: Stream, dtype: np.dtype) -> Array:
    def in_rows(chunk: Array) -> Array:
        flat = np.ascontiguousarray(chunk).reshape(len(chunk), chunk[:1].size).view(dtype)
        return np.asarray(np.count_nonzero(~np.isfinite(flat), axis=1))

    return np.concatenate([np.empty(0, np.int64), *map(in_rows, values.chunks())])
