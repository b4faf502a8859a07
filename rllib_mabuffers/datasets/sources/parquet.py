"""Parquet files with one row for each agent's step, and Arrow tables."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from pyarrow import parquet as pq

from ...core import Data
from .. import arrow, seal
from ..dataset import Batch, Source, Wanted, rows_per_block
from ..layout import IN_PARQUET, Layout

_BYTES_TO_DECODE = 12
"""What pyarrow takes for each value while it decodes: four bytes or more, and its levels."""
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def open_file(path: Path) -> Any:
    """Opening can run code, unless the file has passed `extension_types.check`."""
    return pq.ParquetFile(
        path, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
    )


def read(files: list[Path], root: Path, allow_pickle: bool) -> Source:
    """Directories such as ``module_id=left`` below `root` give their files' rows that column."""
    for path in files:
        seal.check(path)
    layouts = [_layout(open_file(path).schema_arrow, allow_pickle) for path in files]

    def batches(wanted: Wanted) -> Iterator[Batch]:
        for path, layout in zip(files, layouts, strict=True):
            with open_file(path) as file:
                names = list(filter(wanted, _names(file.schema_arrow)))
                row_bytes, partition = _row_bytes(file.metadata), _partition(path, root)
                size, rows = rows_per_block(row_bytes), file.metadata.num_rows
                found = file.iter_batches(size, columns=names or None, use_threads=False)
                for batch in found if rows else ():
                    columns = {n: np.full(len(batch), own) for n, own in partition.items()}
                    yield Batch(columns | columns_of(batch), len(batch), row_bytes, layout=layout)

    is_recorded = all(layout and layout.has_rllib_actions for layout in layouts)
    return Source(batches, "recorded" if is_recorded else "env")


def read_table(table: Any, allow_pickle: bool) -> Source:
    layout, row_bytes = _layout(table.schema, allow_pickle), table.nbytes // max(1, len(table))

    def batches(wanted: Wanted) -> Iterator[Batch]:
        chosen, size = (
            table.select(list(filter(wanted, _names(table.schema)))),
            rows_per_block(row_bytes),
        )
        for start in range(0, len(table), size):
            rows = min(size, len(table) - start)
            yield Batch(columns_of(chosen.slice(start, rows)), rows, row_bytes, layout=layout)

    return Source(batches, "recorded" if layout and layout.has_rllib_actions else "env")


def columns_of(batch: Any) -> Data:
    fields = map(batch.schema.field, _names(batch.schema))
    return {field.name: arrow.to_values(batch[field.name], field.metadata) for field in fields}


def _names(schema: Any) -> list[str]:
    """The columns, less an index that pandas had no name for."""
    if len(set(names := schema.names)) < len(names):
        raise ValueError(f"two columns are both named {max(names, key=names.count)!r}")
    return [name for name in names if not name.startswith("__index_level_")]


def _layout(schema: Any, allow_pickle: bool) -> Layout | None:
    attrs = json.loads((schema.metadata or {}).get(IN_PARQUET, "{}"))
    return Layout.from_attrs(attrs, allow_pickle)


def _row_bytes(metadata: Any) -> int:
    """In the row group where rows are largest. Encoded, a row may be a hundred times smaller."""

    def decoded(group: Any) -> int:
        chunks = map(group.column, range(group.num_columns))
        sizes = (max(c.total_uncompressed_size, c.num_values * _BYTES_TO_DECODE) for c in chunks)
        return int(sum(sizes) // max(1, group.num_rows))

    return max(map(decoded, map(metadata.row_group, range(metadata.num_row_groups))), default=1)


def _partition(path: Path, root: Path) -> dict[str, int | str]:
    folders = path.relative_to(root).parts[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {
        name: int(text) if re.fullmatch("0|-?[1-9][0-9]*", text) else text
        for name, text in pairs
        if text != _NO_VALUE
    }
