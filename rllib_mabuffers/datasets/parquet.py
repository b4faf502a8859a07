"""Reads Parquet files with one row for each agent's step.

Without the metadata that `parquet_writer` adds, a file is read by its column names and types alone.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet as pq

from ..core import Array, Data, casting, nests, snapshots
from . import arrow
from .dataset import BLOCK_BYTES, Block, Dataset
from .episode_ids import KEYS, NUMBER, TIMES, codes_of, episode_numbers
from .flat_names import nested

ATTRIBUTES, ABOUT = b"PANDAS_ATTRS", "rllib_mabuffers"
"""Our metadata is among a frame's `attrs`, which pandas keeps through its edits."""


def open_file(path: Path) -> Any:
    """Opening can run code, unless the file has passed `extension_types.check`."""
    return pq.ParquetFile(path, pre_buffer=False)


def read(files: list[Path], allow_pickle: bool) -> Dataset:
    abouts = [_about(open_file(path), allow_pickle) for path in files]

    def tables() -> Iterator[tuple[Any, dict[str, Any]]]:
        if all(about == abouts[0] for about in abouts) and not _keep_episodes_together(files):
            whole = (open_file(path).read() for path in files)
            yield pa.concat_tables(whole, promote_options="permissive"), abouts[0]
            return
        for path, about in zip(files, abouts, strict=True):
            file = open_file(path)
            is_tidy = len(files) == 1 or _keep_episodes_together([path])
            yield from (
                (own, about) for own in (_whole_episodes(file) if is_tidy else [file.read()])
            )

    def blocks() -> Iterator[Block]:
        return (_by_module(table, about, allow_pickle) for table, about in tables() if len(table))

    return Dataset(blocks, has_rllib_actions=all(own.get("rllib_actions") for own in abouts))


def _about(file: Any, allow_pickle: bool) -> dict[str, Any]:
    text = json.loads((file.schema_arrow.metadata or {}).get(ATTRIBUTES, "{}")).get(ABOUT)
    return dict(snapshots.from_text(text, allow_pickle)) if text else {}


def _keep_episodes_together(files: list[Path]) -> bool:
    """Whether each `eps_id` has adjacent rows in one file."""
    seen: set[Any] = set()
    for file in map(pq.ParquetFile, files):
        if "eps_id" not in file.schema_arrow.names or not file.metadata.num_rows:
            continue
        ids = file.read(["eps_id"])["eps_id"].to_numpy()
        starts = ids[np.append(True, ids[1:] != ids[:-1])].tolist()
        if len(seen) + len(starts) > len(seen := seen | set(starts)):
            return False
    return True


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


def _by_module(table: Any, about: dict[str, Any], allow_pickle: bool) -> Block:
    """A table of arrays for each module."""

    def columns(own: Any, names: Any) -> Data:
        present = (n for n in own.schema.names if n in names and own[n].null_count < len(own))
        return {name: arrow.to_values(name, own[name]) for name in present}

    ids = columns(table, KEYS + TIMES)
    modules = codes_of(ids["module_id"]) if "module_id" in ids else np.zeros(1, int)
    numbers = {NUMBER: episode_numbers(ids)} if "eps_id" in ids else {}
    names, tables = [n for n in table.schema.names if not n.startswith("__index_level_")], []
    for module in range(modules.max() + 1):
        rows: Any = modules == module if modules.any() else slice(None)
        flat = columns(table.filter(rows) if modules.any() else table, names)
        flat = _decoded(flat | nests.select(numbers, rows), about, allow_pickle)
        tables.append(_as_exported(flat, about))
    return tables


def _decoded(flat: Data, about: dict[str, Any], allow_pickle: bool) -> Data:
    """`flat` with Python objects where the file has JSON text for them."""
    for name in flat.keys() & {"infos", "new_infos", *about.get("json", ())}:
        if isinstance(values := flat[name], dict):
            flat[name] = nests.objects(nests.unbatched(values))
        elif values.dtype.kind == "U":
            flat[name] = nests.objects([snapshots.from_text(own, allow_pickle) for own in values])
    return flat


def _as_exported(flat: Data, about: dict[str, Any]) -> Data:
    """Give a module's columns the ids, shapes, dtypes and nests that they had in the buffer."""
    written = [text for text, _ in about["ids"]["module_id"]] if about else []
    module = flat["module_id"].item(0) if "module_id" in flat else next(iter(written), None)
    for name in flat.keys() & about.get("ids", {}).keys():
        ids = dict(about["ids"][name])
        flat[name] = nests.objects([ids.get(own, own) for own in flat[name].tolist()])
    if module not in written and len(written) != 1:
        return nested(flat)
    layout = about["modules"][written.index(module) if module in written else 0]
    for name in flat.keys() & layout["arrays"].keys() - {*KEYS, *TIMES}:
        flat[name] = _in_form(flat[name], *layout["arrays"][name])
    kept = {n: own for n, own in layout["names"].items() if set(nests.leaves(own)) <= flat.keys()}
    table: Data = nests.map_leaves(flat.pop, kept)
    return table | nested(flat)


def _in_form(values: Array, dtype: str, shape: list[int]) -> Array:
    """`values` in their exported dtype and shape, unless an edit has made that impossible."""
    if values.dtype == object and (shape or np.dtype(dtype) != object):
        values = np.array(values.tolist(), dtype)
    if values.size == len(values) * np.prod(shape):
        values = values.reshape(len(values), *shape)
    if {values.dtype.kind, np.dtype(dtype).kind} <= set("biuf") and casting.fits(
        values, np.dtype(dtype)
    ):
        return values.astype(dtype, copy=False)
    return values
