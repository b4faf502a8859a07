"""Brings the dumps of older releases up to date. No other module knows an older format.

docs/reference/snapshot-format.md says how each version differs. The dump given is never changed.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..common.dumps import Dump, Stream
from ..common.nests import Array
from ..history import dumped
from ..selection.pending_errors import PendingErrors
from ..selection.prioritization import flat_update
from ..selection.selector import Selector
from ..store import ITEMS, PADDING, Receipt
from ..trajectories import links
from ..trajectories.read import marked
from .archive import FORMAT_VERSION, check_version

_DEMONSTRATION = 1 << 40
"""What marks the id of a demonstration in format 3."""


def migrated(dump: Dump) -> Dump:
    """A buffer's dump in the current format. Those of its shards are migrated by the shards."""
    check_version(dump)
    for migrate in _MIGRATIONS[dump["format_version"] - 1 :]:
        dump = migrate(dump)
    return dump | {"format_version": FORMAT_VERSION}


def migrated_policy(dump: Dump) -> Dump:
    """The dump of one policy of a batch buffer, which before format 3 does not name its format."""
    if "format_version" in dump:
        check_version(dump)
        return dump
    dump = _with_current_columns({"frames": [], **dump})
    return dump if "retired" in dump["table"] else _policy_from_1(dump)


def _from_1(dump: Dump) -> Dump:
    dump = dict(dump)
    if "policies" in dump:
        dump["policies"] = [_policy_from_1(policy) for policy in dump["policies"]]
    elif "episodes" in dump:
        saved, table = dump["episodes"], _table_from_1(dump["episodes"]["table"])
        runs_added = [[key, runs] for key, *_, runs in saved["added"]]
        dump["episodes"] = saved | {"table": table, "runs_added": runs_added}
        dump["latest"] = [n | {"padded": n["ids"].shape[-1]} for n in dump.get("latest", [])]
        dump["reports"] = _reports_from_1(dump.get("reports", []), table)
    elif dump["class"] == "GameReplay":
        table = _table_from_1(dump["table"], dropped=("agent_id", "network_id"))
        arrival = np.arange(table["selector"]["head"], table["selector"]["tail"])
        dump |= {"table": table, "tallies": None, "stalest": Stream.of(arrival)}
    elif "table" in dump:
        dump["table"] = _table_from_1(dump["table"])
    return dump


def _policy_from_1(policy: Dump) -> Dump:
    table = _table_from_1(policy["table"])
    return policy | {"table": table, "reports": _reports_from_1(policy["reports"], table)}


def _table_from_1(table: Dump, dropped: tuple[str, ...] = ()) -> Dump:
    def current(rows: Dump) -> Dump:
        return rows | {"columns": {n: c for n, c in rows["columns"].items() if n not in dropped}}

    groups = [group | {"rows": current(group["rows"])} for group in table["groups"]]
    return table | {"groups": groups, "retired": []}


def _reports_from_1(reports: list[Dump], table: Dump) -> Dump:
    """Format 1 has each policy's errors since the latest sample."""
    pending, items = PendingErrors(), Selector()
    items.advance(0, table["selector"]["tail"])
    for node in reports:
        update = flat_update((node["ids"].read(), node["errors"].read()))
        items.check_update(*update)
        pending.apply(items, {node["key"]: update})
    return pending.dump()


def _from_2(dump: Dump) -> Dump:
    """Format 2 has two histories, in which a sequence knows only the step that was drawn."""
    dump = dict(_with_current_columns(dump))
    if "episodes" not in dump:
        return dump
    history = [{"key": n["key"], **dumped(_latest_from_2(n))} for n in dump.get("latest", [])]
    dump = {"reports": PendingErrors().dump(), **dump}
    joint = _joint_from_2(dump["episodes"], 0)
    dump["episodes"] = dump["episodes"] | {"layouts": []}
    if saved := dump.get("demonstrations"):
        dump["demonstrations"] = saved | {"episodes": saved["episodes"] | {"layouts": []}}
        others = _joint_from_2(saved["episodes"], _DEMONSTRATION)
        pairs = itertools.zip_longest(joint[::-1], others[::-1])
        joint = [receipt for pair in pairs for receipt in filter(None, pair)][::-1]
    return dump | {"history": history + [{"key": ITEMS, **dumped(each)} for each in joint]}


def _with_current_columns(node: Any) -> Any:
    """`node`, in which frames name their axis, and links are distances. Early dumps lack that."""
    if not isinstance(node, dict):
        return list(map(_with_current_columns, node)) if isinstance(node, list) else node
    current = {key: _with_current_columns(child) for key, child in node.items()}
    if node.get("kind") == "frames":
        current.setdefault("axis", -1)
    column = current.get("columns", {}).get(links.LINKS) if "tail" in node else None
    if column and column["values"].dtype == np.int64:
        column["values"] = _as_distances(column["values"], node["head"])
    return current


def _as_distances(positions: Stream, head: int) -> Stream:
    """Links with 32-bit distances in place of 64-bit positions."""

    def chunks() -> Iterator[Array]:
        first = head
        for chunk in positions.chunks():
            records, rows = chunk.copy(), np.arange(first, first + len(chunk))
            for link in (links.NEXT, links.PREVIOUS):
                records[:, link] = abs(chunk[:, link] - rows) * (chunk[:, link] >= 0)
            records[:, links.STEP] = chunk[:, links.STEP].clip(max=links.MOST)
            first += len(chunk)
            yield records.astype(np.int32)

    return Stream(np.dtype(np.int32), positions.shape, chunks)


def _latest_from_2(node: Dump) -> Receipt:
    ids = node["ids"].read()
    if ids.ndim == 1:
        return Receipt(ids)
    lengths = node["lengths"].read()
    burn_ins = lengths - (ids != PADDING).sum(axis=1)
    return Receipt(ids.max(axis=1), marked(ids, burn_ins, lengths), None, int(node["padded"]))


def _joint_from_2(saved: Dump, tag: int) -> list[Receipt]:
    receipts, steps_from = [], None
    for node in saved.get("joint_samples", []):
        ids, starts, stops = node["entries"].read().T
        alive, grid = node["alive"].read() if node.get("alive") else None, None
        if width := int(node["width"]):
            grid = ids[:, None].repeat(width, axis=1)
            for row in grid if node["whole"] else ():
                steps_from = steps_from or _episode_steps(saved)
                steps = steps_from(row[0])[:width]
                row[: len(steps)] = steps
            grid = marked(grid + tag, starts, stops)
        receipts.append(Receipt(ids + tag, grid, alive, width))
    return receipts


def _episode_steps(saved: Dump) -> Callable[[int], Array]:
    """Gives the env steps of the episode that starts with an id, unless that is evicted."""
    head, tail = (saved["table"]["selector"][end] for end in ("head", "tail"))
    ends = {node["key"]: node["runs"]["ends"] for node in saved["modules"]}
    numbers = np.full(tail - head, -1)
    for group in saved["table"]["groups"]:
        rows = group["rows"]["columns"][links.LINKS]["values"].read()
        about = ends[group["key"]]["columns"][links.ABOUT]["values"].read()
        steps = links.whole_id(rows[:, links.ITEM], head)
        numbers[steps - head] = about[rows[:, links.RUN], links.EPISODE]
    return lambda first: head + np.flatnonzero(first >= head and numbers == numbers[first - head])


_MIGRATIONS = [_from_1, _from_2]
