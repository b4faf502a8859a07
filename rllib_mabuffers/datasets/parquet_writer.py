"""Writes Parquet files with one row for each agent's step.

The columns are plain Arrow, for any reader. The metadata adds their `Layout`, and a `seal`.
"""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet as pq

from ..core import nests, refusals, snapshots
from . import arrow, seal
from .contents import UNKNOWN, Contents, ModuleRows, merged_order
from .flat_names import flattened
from .layout import IDS, IN_PARQUET, Layout, written_ids
from .progress import progress

_OTHER_FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".h5", ".hdf5", ".npz", ".xlsx", ".zip")


def write(path: snapshots.Path, contents: Contents, allow_pickle: bool) -> None:
    """Atomically replace the file at `path`."""
    if (suffix := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise ValueError(
            f"an export is a Parquet file, so name it .parquet, not {suffix}. For another format, "
            "use to_pandas()"
        )
    writer = _Writer(contents, allow_pickle)
    options = {"use_dictionary": list(IDS), "write_page_checksum": True}
    with progress("Exporting", contents.rows) as bar, snapshots.replacing(path) as file:
        with pq.ParquetWriter(file, writer.schema, **options) as output:
            for block in filter(None, contents.blocks):
                table = pa.concat_tables(map(writer.table, block))
                output.write_table(table.take(merged_order(block)) if len(block) > 1 else table)
                bar.update(len(table))
            output.add_key_value_metadata(seal.BLANK)
        seal.fill_in(file)


class _Writer:
    """Gives all modules' rows one schema."""

    def __init__(self, contents: Contents, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        flat = [flattened(table) for table in contents.layouts.values()]
        names = list(dict.fromkeys(name for own in flat for name in own)) or ["agent_id"]
        names.insert(names.index("agent_id") + 1, "module_id")
        ids = {"agent_id": contents.agents, "module_id": list(contents.layouts)}
        self._ids = {name: written_ids(own) for name, own in ids.items() if own is not None}
        self._types = {
            name: pa.array(self._ids[name].values()).type
            if name in self._ids
            else arrow.common_type(
                [a for own in flat if (a := own.get(name)) is not None and a.dtype != UNKNOWN]
            )
            for name in names
        }
        layout = Layout.of(contents.layouts, contents.has_rllib_actions)._replace(
            ids={name: {t: own for own, t in found.items()} for name, found in self._ids.items()},
            json=frozenset(name for name, kind in self._types.items() if kind is None),
            is_flat=True,
        )
        fields = [
            (name, pa.string() if kind is None else kind) for name, kind in self._types.items()
        ]
        self.schema = pa.schema(fields, {IN_PARQUET: json.dumps(layout.attrs(allow_pickle))})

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
