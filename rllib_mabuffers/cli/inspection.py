"""What is in a snapshot, read without building the buffer, importing Ray or unpickling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.common.dumps import Dump, Stream
from ..core.common.nests import PRIVATE, Array
from ..core.items.group import steps_taken
from ..core.items.spans import Spans
from ..core.snapshot import snapshots
from ..core.snapshot.footprint import Footprint, leaf_columns

_QUANTILES = {"min": 0.0, "p05": 0.05, "median": 0.5, "p95": 0.95, "max": 1.0}


@dataclass
class Contents:
    """A summary that JSON can hold, and each policy's values behind its spreads."""

    summary: dict[str, Any]
    values: dict[str, dict[str, Array]]


def inspect(path: snapshots.Path) -> Contents:
    """Summarise a snapshot, and verify all its checksums."""
    policies: dict[str, Any] = {}
    values = {}
    with snapshots.opened(path, allow_pickle=None) as dump:
        buffers = [shard["buffer"] for shard in dump.get("shards", ())] or [dump]
        for buffer in buffers:
            for key, figures, own_values in _policies(buffer):
                name, copies = str(key), 1
                while name in policies:  # Each shard has its own.
                    copies += 1
                    name = f"{key} ({copies})"
                policies[name], values[name] = figures, own_values
        clocks = [(_spans(t, t["clock"]), t["capacity"]) for b in buffers for t in _tables(b)]
        for stream in _streams(dump):
            for _ in stream.chunks():
                pass
    capacity = sum(own for _, own in clocks)
    summary = {key: dump[key] for key in ("class", "format_version", "options")} | {
        "capacity": capacity,
        "fill": sum(steps_taken(clock, clock) for clock, _ in clocks) / max(1, capacity),
        "policies": policies,
        "frame_bytes": sum(pool.nbytes for buffer in buffers for pool in buffer.get("frames", ())),
    }
    return Contents(summary, values)


def _streams(node: Any) -> Iterator[Stream]:
    if isinstance(node, Stream):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _streams(child)


def _tables(buffer: Dump) -> list[Dump]:
    holders = buffer["policies"] if "policies" in buffer else [buffer.get("episodes", buffer)]
    return [holder["table"] for holder in holders]


def _spans(table: Dump, spans: Dump) -> Spans:
    return Spans.restored(spans, table["selector"]["head"], table["selector"]["tail"])


def _policies(buffer: Dump) -> Iterator[tuple[Any, dict[str, Any], dict[str, Array]]]:
    """(id, figures, values) of each policy that has rows."""
    waiting = {policy["key"]: policy["unfinished"] for policy in buffer.get("policies", ())}
    tables, modules = _tables(buffer), buffer.get("episodes", {}).get("modules", ())
    run_ends = {module["key"]: module["runs"]["ends"] for module in modules}
    sizes = Footprint([*(g["rows"] for t in tables for g in t["groups"]), *run_ends.values()])
    for table in tables:
        clock = _spans(table, table["clock"])
        groups = [g for g in table["groups"] if g["rows"]["tail"] > g["rows"]["head"]]
        for group in groups:
            spans = _spans(table, group["spans"])
            rows = [group["rows"], *([run_ends[group["key"]]] if run_ends else [])]
            episodes = waiting.get(group["key"], {}).get("episodes", ())
            rows += [episode["rows"] for episode in episodes if episode["rows"]]
            figures = {
                "rows": spans.tail - spans.start(spans.oldest),
                "items": len(spans),
                "capacity": table["capacity"],
                "fill": steps_taken(spans, clock) / table["capacity"],
                "bytes": sum(map(sizes.of_rows, rows))
                + sizes.of_selector(group["selector"])
                + sizes.of_selector(table["selector"]) // len(groups),
                "columns": {
                    path: _layout(column) | {"bytes": sizes.of_column(column)}
                    for path, column in leaf_columns(group["rows"])
                    if not path.startswith(PRIVATE)
                },
            }
            values = _values(table, group, spans, clock)
            yield group["key"], figures | {n: _spread(v) for n, v in values.items()}, values


def _values(table: Dump, group: Dump, spans: Spans, clock: Spans) -> dict[str, Array]:
    values, items = {}, spans.taking()
    if "priorities" in group["selector"]:
        values["priorities"] = group["selector"]["priorities"].read()
    if "priorities" in table["selector"]:
        values["priorities"] = table["selector"]["priorities"].read()[items - clock.oldest]
    rewards = group["rows"]["columns"].get("rewards", {}).get("values")
    if rewards is not None and rewards.dtype.kind in "biuf":
        values["rewards"] = rewards.read().astype(np.float64).ravel()
    values["ages"] = (clock.tail - np.add(*clock.bounds(items))).repeat(spans.bounds(items)[1])
    return values


def _layout(column: Dump) -> dict[str, Any]:
    if column["kind"] == "array":
        return {"dtype": str(column["values"].dtype), "shape": list(column["values"].shape[1:])}
    return {"dtype": str(np.dtype(column.get("dtype", object))), "shape": column["shape"]}


def _spread(values: Array) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    figures: dict[str, Any] = {"count": len(values), "not_finite": len(values) - len(finite)}
    if len(finite):
        with np.errstate(all="ignore"):
            found = [*np.quantile(finite, list(_QUANTILES.values())), finite.mean(), finite.std()]
        for name, value in zip([*_QUANTILES, "mean", "std"], found, strict=True):
            figures[name] = float(value) if math.isfinite(value) else None
    return figures
