"""Parquet files with one row for each agent's step.

The columns are plain Arrow, for any reader. The schema's metadata adds what Arrow cannot say: each
module's nests, dtypes and shapes, the columns that hold JSON, and the ids that are written as text.
A file without that metadata is read by its column names and types alone.
"""

import base64
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet as pq

from ..core import Data, atomic, manifest, nests, refusals, snapshots
from . import arrow
from .contents import UNKNOWN, Contents, ModuleRows, merged_order
from .dataset import BLOCK_BYTES, Block, Dataset
from .flat_names import flattened, names_in, nested
from .progress import progress

_METADATA = b"rllib_mabuffers"
_IDS = ("agent_id", "module_id")


def write(path: snapshots.Path, contents: Contents, allow_pickle: bool) -> None:
    """Atomically replace the file at `path`."""
    writer = _Writer(contents, allow_pickle)
    with (
        progress("Exporting", contents.rows) as bar,
        atomic.replacing(path) as file,
        pq.ParquetWriter(file, writer.schema, use_dictionary=list(_IDS)) as output,
    ):
        for block in filter(None, contents.blocks):
            table = pa.concat_tables(map(writer.table, block))
            output.write_table(table.take(merged_order(block)) if len(block) > 1 else table)
            bar.update(len(table))


class _Writer:
    """Gives all modules' rows one schema."""

    def __init__(self, contents: Contents, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        flat = [flattened(table) for table in contents.layouts.values()]
        names = list(dict.fromkeys(name for own in flat for name in own)) or ["agent_id"]
        names.insert(names.index("agent_id") + 1, "module_id")
        ids = {"agent_id": contents.agents, "module_id": list(contents.layouts)}
        self._ids = {name: _written_ids(own) for name, own in ids.items() if own is not None}
        self._types = {
            name: pa.array(self._ids[name].values()).type
            if name in self._ids
            else arrow.common_type(
                [a for own in flat if (a := own.get(name)) is not None and a.dtype != UNKNOWN]
            )
            for name in names
        }
        about = {
            "modules": [
                {
                    "names": names_in(table),
                    "arrays": {n: [a.dtype.str, list(a.shape[1:])] for n, a in own.items()},
                }
                for table, own in zip(contents.layouts.values(), flat, strict=True)
            ],
            "ids": {
                name: [[text, own] for own, text in found.items()]
                for name, found in self._ids.items()
            },
            "json": [name for name, kind in self._types.items() if kind is None],
            "rllib_actions": contents.has_rllib_actions,
        }
        fields = [
            (name, pa.string() if kind is None else kind) for name, kind in self._types.items()
        ]
        self.schema = pa.schema(fields, {_METADATA: manifest.to_text(about, allow_pickle)})

    def table(self, rows: ModuleRows) -> Any:
        flat, count = flattened(rows.table), len(rows.places)
        flat["module_id"], columns = nests.objects([rows.module] * count), []
        for field in self.schema:
            if (values := flat.get(field.name)) is None or values.dtype == UNKNOWN:
                columns.append(pa.nulls(count, field.type))
            elif ids := self._ids.get(field.name):
                columns.append(pa.array([ids[own] for own in values], field.type))
            else:
                try:
                    columns.append(
                        arrow.to_arrow(values, self._types[field.name], self._allow_pickle)
                    )
                except refusals.PickleRefused:
                    raise refusals.PickleRefused(f"column {field.name!r}") from None
        return pa.Table.from_arrays(columns, schema=self.schema)


def _written_ids(ids: Iterable[Hashable]) -> dict[Hashable, Any]:
    """Ids that are all text or all integers stay as they are. Others become text."""
    kinds = {type(own) for own in ids if own is not None}
    return {
        own: own if kinds <= {str} or kinds == {int} or own is None else repr(own) for own in ids
    }


def open_file(path: Path, allow_pickle: bool) -> Any:
    """Refuses a file with Ray's column types, whose description Ray may unpickle as it opens."""
    with path.open("rb") as file:
        size = file.seek(0, 2)
        file.seek(max(0, size - 8))
        file.seek(max(0, size - 8 - int.from_bytes(file.read(4), "little")))
        footer = file.read()
    # The Arrow schema is in base 64, where a name looks different at each of three offsets.
    marks = (base64.b64encode(bytes(offset) + b"ray.data.arrow")[4:-4] for offset in range(3))
    if not allow_pickle and any(mark in footer for mark in marks):
        raise refusals.PickleRefused("a column of Ray's own type")
    return pq.ParquetFile(path, pre_buffer=False)


def read(files: list[Path], allow_pickle: bool) -> Dataset:
    def about_of(file: Any) -> dict[str, Any]:
        text = (file.schema_arrow.metadata or {}).get(_METADATA)
        return dict(manifest.from_text(text, allow_pickle)) if text else {}

    def blocks() -> Iterator[Block]:
        for path in files:
            file = open_file(path, allow_pickle)
            about = about_of(file)
            for table in _whole_episodes(file):
                yield _tables(table, about, allow_pickle)

    first = about_of(open_file(files[0], allow_pickle))
    return Dataset(blocks, has_rllib_actions=first.get("rllib_actions", False))


def _whole_episodes(file: Any) -> Iterator[Any]:
    """Tables of about a block's size that end where `eps_id` changes, or else the whole file."""
    groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
    size = sum(group.total_byte_size for group in groups)
    waiting: list[Any] = []
    for batch in file.iter_batches(max(1, file.metadata.num_rows * BLOCK_BYTES // max(1, size))):
        episodes = (
            batch["eps_id"].to_numpy(False) if "eps_id" in batch.schema.names else np.empty(0)
        )
        if len(changes := np.flatnonzero(episodes[1:] != episodes[:-1])):
            yield pa.Table.from_batches([*waiting, batch[: changes[-1] + 1]])
            waiting, batch = [], batch[changes[-1] + 1 :]
        waiting.append(batch)
    if waiting:
        yield pa.Table.from_batches(waiting)


def _tables(table: Any, about: dict[str, Any], allow_pickle: bool) -> Block:
    """A table of arrays for each module."""
    modules = table["module_id"].to_pylist() if "module_id" in table.schema.names else [None]
    distinct, tables = list(dict.fromkeys(modules)), []
    for module in distinct:
        own = table.filter([each == module for each in modules]) if len(distinct) > 1 else table
        present = (name for name in own.schema.names if own[name].null_count < len(own))
        flat = {name: arrow.to_values(name, own[name]) for name in present}
        tables.append(_as_exported(flat, module, about, allow_pickle) if about else nested(flat))
    return tables


def _as_exported(flat: Data, module: Any, about: dict[str, Any], allow_pickle: bool) -> Data:
    """Give a module's columns the ids, shapes, dtypes and nests that they had in the buffer."""
    layout = about["modules"][[text for text, _ in about["ids"]["module_id"]].index(module)]
    for name, values in flat.items():
        if name in about["ids"]:
            ids = dict(about["ids"][name])
            flat[name] = nests.objects([ids.get(own, own) for own in values.tolist()])
        elif name in layout["arrays"]:
            dtype, shape = layout["arrays"][name]
            if name in about["json"]:
                rows = [manifest.from_text(text, allow_pickle) for text in values.tolist()]
                values = np.array(rows, dtype) if shape else nests.objects(rows)
            flat[name] = values.astype(dtype, copy=False).reshape(len(values), *shape)
    kept = {n: own for n, own in layout["names"].items() if set(nests.leaves(own)) <= flat.keys()}
    table: Data = nests.map_leaves(flat.pop, kept)
    return table | nested(flat)
