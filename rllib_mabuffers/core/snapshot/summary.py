"""Describes the tables in a dump without restoring them, and so without unpickling."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.dumps import Dump
from ..common.nests import PRIVATE, Array
from ..items.group import steps_taken
from ..items.spans import Spans
from .footprint import Footprint, leaf_columns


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
    sizes = Footprint([*inside, *(rows for own in other_rows.values() for rows in own)], frames)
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
