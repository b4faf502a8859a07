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
from ..lookalikes import could_name_an_episode

_BYTES_TO_DECODE = 12
"""What pyarrow takes for each value while it decodes: four bytes or more, and its levels."""
_PLAIN = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|[Tt]rue|[Ff]alse")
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

    partitions = _partitions(files, root)

    def batches(wanted: Wanted) -> Iterator[Batch]:
        folder = files[0].parent
        for path, layout, partition in zip(files, layouts, partitions, strict=True):
            with open_file(path) as file:
                names, start = list(filter(wanted, _names(file.schema_arrow))), 0
                row_bytes, indexes = _row_bytes(file.metadata), _range_indexes(file)
                found = file.iter_batches(
                    rows_per_block(row_bytes), columns=names or None, use_threads=False
                )
                for batch in found if file.metadata.num_rows else ():
                    rows = slice(start, start + len(batch))
                    columns = {name: np.full(len(batch), own) for name, own in partition.items()}
                    columns |= {name: np.array(own[rows]) for name, own in indexes.items()}
                    is_seam = path.parent != folder or could_name_an_episode(path.stem)
                    yield Batch(
                        columns | columns_of(batch), len(batch), row_bytes,
                        layout=layout, is_seam=is_seam and not start,
                    )  # fmt: skip
                    start, folder = rows.stop, path.parent

    is_recorded = all(layout and layout.has_rllib_actions for layout in layouts)
    return Source(batches, "recorded" if is_recorded else "env")


def read_table(table: Any, allow_pickle: bool) -> Source:
    layout, row_bytes = _layout(table.schema, allow_pickle), table.nbytes // max(1, len(table))

    def batches(wanted: Wanted) -> Iterator[Batch]:
        chosen = table.select(list(filter(wanted, _names(table.schema))))
        for start in range(0, len(table), size := rows_per_block(row_bytes)):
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


def _range_indexes(file: Any) -> dict[str, range]:
    """pandas writes a named index that counts evenly into the metadata, and not as a column."""
    described = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    found = (own for own in described if isinstance(own, dict) and own["name"] is not None)
    ranges = {str(own["name"]): range(own["start"], own["stop"], own["step"]) for own in found}
    return {name: own for name, own in ranges.items() if len(own) == file.metadata.num_rows}


def _partitions(files: list[Path], root: Path) -> list[Data]:
    """The values that each file's folders give. A column is text if any of its values is."""
    found = []
    for path in files:
        folders = (own.split("=", 1) for own in path.relative_to(root).parts[:-1] if "=" in own)
        found.append({unquote(name): unquote(text) for name, text in folders if text != _NO_VALUE})
    texts = {name for own in found for name, text in own.items() if not _PLAIN.fullmatch(text)}
    return [
        {n: v if n in texts else json.loads(v.lower()) for n, v in own.items()} for own in found
    ]
