"""What RLlib's recorder writes: Parquet files of packed episodes, or of rows.

Unless it is given `output_max_rows_per_file`, each write repeats all the earlier ones.
"""

import base64
import itertools
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from ..core import Data, nests, refusals
from . import arrow, parquet
from .dataset import Block, Dataset, library

_EPISODES = "item"


def is_recording(files: list[Path]) -> bool:
    schema = parquet.open_file(files[0]).schema_arrow
    if schema.names == [_EPISODES]:
        return True
    return {"eps_id", "weights_seq_no", "priority"} & set(schema.names) == {
        "eps_id",
        "weights_seq_no",
    }


def read(files: list[Path], allow_pickle: bool) -> Dataset:
    has_episodes = parquet.open_file(files[0]).schema_arrow.names == [_EPISODES]

    def blocks() -> Iterator[Block]:
        pieces = (_chunks if has_episodes else _rows)(files, allow_pickle)
        running: dict[Any, list[Data]] = {}
        for piece in pieces:
            episode = piece["eps_id"].item(0)
            running.setdefault(episode, []).append(piece)
            if piece["terminateds"][-1] or piece["truncateds"][-1]:
                yield [_joined(running.pop(episode))]
        yield from ([_joined(own)] for own in running.values())

    return Dataset(blocks, has_rllib_actions=True)


def _joined(pieces: list[Data]) -> Data:
    table: Data = nests.map_leaves(lambda *own: nests.join(own), *pieces)
    return table


def _chunks(files: list[Path], allow_pickle: bool) -> Iterator[Data]:
    """The rows of each distinct chunk of an episode."""
    codec, seen = library("msgpack_numpy", "RLlib's recorded episodes"), set()

    def decode(node: dict[Any, Any]) -> Any:
        is_plain = not node.get(b"kind") and not np.dtype(node.get(b"type")).hasobject
        if b"nd" in node and not (is_plain or allow_pickle):
            raise refusals.PickleRefused("an episode")
        return codec.decode(node)

    for path in files:
        for batch in parquet.open_file(path).iter_batches(64):
            for packed in batch[_EPISODES].to_pylist():
                state = msgpack.unpackb(packed, object_hook=decode, strict_map_key=False)
                steps = state["t"] - state["t_started"]
                if steps > 0 and (key := (state["id_"], state["t_started"])) not in seen:
                    seen.add(key)
                    yield _chunk_rows(state, steps)


def _chunk_rows(state: dict[str, Any], steps: int) -> Data:
    seen = _stacked(state["observations"]["data"][-steps - 1 :])
    infos, last = nests.objects(state["infos"]["data"][-steps - 1 :]), np.arange(steps) == steps - 1
    return {
        "eps_id": np.full(steps, state["id_"]),
        "t": np.arange(state["t_started"], state["t"]),
        "obs": nests.select(seen, slice(-1)),
        "new_obs": nests.select(seen, slice(1, None)),
        "infos": infos[:-1],
        "new_infos": infos[1:],
        "actions": _stacked(state["actions"]["data"][-steps:]),
        "rewards": np.array(state["rewards"]["data"][-steps:], np.float64),
        "terminateds": last & state["is_terminated"],
        "truncateds": last & state["is_truncated"],
    }


def _stacked(rows: list[Any]) -> Any:
    """Rows as a column. MessagePack has turned the values of a Tuple space into lists."""
    if isinstance(first := rows[0], dict):
        return {key: _stacked([row[key] for row in rows]) for key in first}
    if isinstance(first, list | tuple):
        return tuple(_stacked(list(own)) for own in zip(*rows, strict=True))
    return nests.as_values(rows)


def _rows(files: list[Path], allow_pickle: bool) -> Iterator[Data]:
    """The rows of each episode in each write that the next one does not repeat."""
    names = ["eps_id", "obs", "new_obs", "actions", "rewards", "terminateds", "truncateds"]
    writes: Iterator[Any] = (
        pa.concat_tables(parquet.open_file(path).read(names) for path in own)
        for _, own in itertools.groupby(files, lambda path: path.parent)
    )
    for write, following in itertools.pairwise(itertools.chain(writes, [pa.table({})])):
        if not following.slice(0, len(write)).equals(write):
            table: Data = {name: _unpacked(name, write[name], allow_pickle) for name in names}
            episodes: Any = table["eps_id"]
            starts = np.flatnonzero(np.append(True, episodes[1:] != episodes[:-1])).tolist()
            for start, stop in itertools.pairwise([*starts, len(episodes)]):
                yield nests.select(table, slice(start, stop))


def _unpacked(name: str, column: Any, allow_pickle: bool) -> Any:
    values = arrow.to_values(name, column)
    if name == "eps_id" or type(values) is not np.ndarray or values.dtype.kind != "U":
        return values
    if not allow_pickle:
        raise refusals.PickleRefused(f"column {name!r}")
    lz4 = library("lz4.frame", "RLlib's recorded rows")
    return _stacked(
        [pickle.loads(lz4.decompress(base64.b64decode(row))) for row in values.tolist()]
    )
