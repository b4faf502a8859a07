"""What RLlib records: Parquet files of packed episodes or of rows, and JSON files of batches.

Unless it is given `output_max_rows_per_file`, each write of Parquet repeats all the earlier ones.
"""

import base64
import itertools
import json
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from ...core import Data, nests, refusals
from ..dataset import Batch, Source, Wanted, library
from ..naming import Naming
from . import arrays, parquet

_EPISODES = "item"
_OTHER_JSON = "For other JSON, give the data frame that pandas.read_json makes of it"
_SINGLE_AGENT = "agent0"
"""What RLlib calls the agent of a single-agent env."""


def is_recording(files: list[Path]) -> bool:
    """Whether these Parquet files are. An export may have `weights_seq_no`, but has a priority."""
    names = parquet.open_file(files[0]).schema_arrow.names
    marks = {"eps_id", "weights_seq_no", "priority"} & set(names)
    return names == [_EPISODES] or marks == {"eps_id", "weights_seq_no"}


def read_parquet(files: list[Path], naming: Naming, allow_pickle: bool) -> Source:
    has_episodes = parquet.open_file(files[0]).schema_arrow.names == [_EPISODES]
    tables = _chunks if has_episodes else _rows
    return Source(_batches(lambda: tables(files, allow_pickle), naming), "recorded")


def read_json(files: list[Path], naming: Naming, allow_pickle: bool) -> Source:
    """Its actions are a policy's if an algorithm wrote them, but the env's if a script did."""
    return Source(_batches(lambda: _json_batches(files, allow_pickle), naming), "unknown")


def _batches(
    tables: Callable[[], Iterator[Data]], naming: Naming
) -> Callable[[Wanted], Iterator[Batch]]:
    def batches(wanted: Wanted) -> Iterator[Batch]:
        for table in tables():
            yield from arrays.batches(table, naming, wanted, has_extras=True)

    return batches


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
    seen = _space_values(state["observations"]["data"][-steps - 1 :])
    infos, last = nests.objects(state["infos"]["data"][-steps - 1 :]), np.arange(steps) == steps - 1
    return {
        "eps_id": np.full(steps, state["id_"]),
        "t": np.arange(state["t_started"], state["t"]),
        "obs": nests.select(seen, slice(-1)),
        "new_obs": nests.select(seen, slice(1, None)),
        "infos": infos[:-1],
        "new_infos": infos[1:],
        "actions": _space_values(state["actions"]["data"][-steps:]),
        "rewards": np.array(state["rewards"]["data"][-steps:], np.float64),
        "terminateds": last & state["is_terminated"],
        "truncateds": last & state["is_truncated"],
    }


def _space_values(rows: list[Any]) -> Any:
    """Rows as a column. MessagePack has turned the values of a Tuple space into lists."""
    if isinstance(first := rows[0], dict):
        return {key: _space_values([row[key] for row in rows]) for key in first}
    if isinstance(first, list | tuple):
        return tuple(_space_values(list(own)) for own in zip(*rows, strict=True))
    return nests.as_values(rows)


def _rows(files: list[Path], allow_pickle: bool) -> Iterator[Data]:
    """The rows of each write that the next one does not repeat."""
    names = ["eps_id", "obs", "new_obs", "actions", "rewards", "terminateds", "truncateds"]
    writes: Iterator[Any] = (
        pa.concat_tables(parquet.open_file(path).read(names) for path in own)
        for _, own in itertools.groupby(files, lambda path: path.parent)
    )
    for write, following in itertools.pairwise(itertools.chain(writes, [pa.table({})])):
        if len(write) and not following.slice(0, len(write)).equals(write):
            table = parquet.columns_of(write)
            for name, values in table.items():
                if name != "eps_id" and type(values) is np.ndarray and type(values[0]) is str:
                    table[name] = _space_values([_unpacked(name, v, allow_pickle) for v in values])
            yield table


def _json_batches(files: list[Path], allow_pickle: bool) -> Iterator[Data]:
    """Each policy's rows in each line. In a team's batch, `t` counts the env's steps."""
    for path in files:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                record = _record(line, f"line {number} of {path.name}")
                if record.pop("type") == "SampleBatch":
                    table = _json_columns(record, allow_pickle)
                    if set(table.get("agent_id", ())) == {_SINGLE_AGENT}:
                        del table["agent_id"]
                    yield table
                    continue
                for module, batch in record["policy_batches"].items():
                    table = _json_columns(batch, allow_pickle)
                    table["module_id"] = np.full(len(table["rewards"]), module)
                    renamed = {"t": "env_step"}
                    renamed |= {} if "agent_id" in batch else {"agent_index": "agent_id"}
                    yield {renamed.get(name, name): values for name, values in table.items()}


def _record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where} is no whole batch, as RLlib writes them ({error.msg}). {_OTHER_JSON}"
        ) from None
    if not (isinstance(record, dict) and record.get("type") in ("SampleBatch", "MultiAgentBatch")):
        raise ValueError(f"{where} is not one of RLlib's batches. {_OTHER_JSON}")
    return record


def _json_columns(record: dict[str, Any], allow_pickle: bool) -> Data:
    return {
        name: _unpacked(name, values, allow_pickle) if isinstance(values, str) else values
        for name, values in record.items()
    }


def _unpacked(name: str, packed: str, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise refusals.PickleRefused(f"the compressed column {name!r}")
    lz4 = library("lz4.frame", "RLlib's compressed columns")
    return pickle.loads(lz4.decompress(base64.b64decode(packed)))
