"""What a buffer holds, as flat rows: one for each agent's step."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core import Array, Data, Table, Trajectories, WindowSample, nests
from .dataset import BLOCK_BYTES, library
from .flat_names import flattened
from .progress import progress

UNKNOWN = np.dtype("V1")
"""The dtype of a column whose values are all missing."""


class ModuleRows(NamedTuple):
    module: Hashable
    table: Data
    """Every column except `module_id`."""
    places: Array
    """The rows of a block's modules are merged in the order of these numbers."""


class Contents(NamedTuple):
    """It refers to live storage, so use it under the buffer's lock."""

    layouts: dict[Hashable, Data]
    """Each module's columns, without rows."""
    agents: list[Hashable] | None
    """All that `agent_id` holds, if that is a column of objects."""
    rows: int
    blocks: Iterator[list[ModuleRows]]
    has_rllib_actions: bool


def rows_per_block(layouts: dict[Hashable, Data]) -> int:
    leaves = (leaf for table in layouts.values() for leaf in nests.leaves(table))
    return max(
        1,
        BLOCK_BYTES
        // max(1, sum(leaf.itemsize * np.prod(leaf.shape[1:], dtype=int) for leaf in leaves)),
    )


def has_unit_actions(table: Table) -> bool:
    """Whether all continuous actions lie in [-1, 1], as those that RLlib's modules give do."""
    for key, layout in table.layout().items():
        held, size = table.positions(key), rows_per_block({key: layout})
        for start in held[::size] if "actions" in layout else ():
            rows = table.read_rows(key, np.arange(start, min(start + size, held.stop)), ["actions"])
            if any(leaf.dtype.kind == "f" and (abs(leaf) > 1).any() for leaf in nests.leaves(rows)):
                return False
    return True


def step_rows(trajectories: Trajectories, sample: WindowSample, ids: Array) -> Data:
    """The flat rows of a sample that `Trajectories.read_steps` has made of `ids`."""
    identities = {
        "eps_id": sample.episodes,
        "t": sample.t,
        "env_step": ids[sample.draws],
        "agent_id": nests.objects(trajectories.agents(sample.owners)),
        "priority": sample.weights,
        "batch_indexes": sample.ids,
    }
    following = {f"new_{name}": values for name, values in sample.following.items()}
    flags = {"terminateds": sample.terminated, "truncateds": sample.truncated}
    return identities | sample.data | following | flags | identities


def to_frame(contents: Contents) -> Any:
    """A data frame. A cell of a column with further axes is an array."""
    pandas, frames = library("pandas", "to_pandas"), []

    def frame_of(module: Hashable, table: Data) -> Any:
        flat = {name: _cells(values) for name, values in flattened(table).items()}
        rows = len(next(iter(flat.values())))
        frame = pandas.DataFrame(flat)
        frame.insert(list(flat).index("agent_id") + 1, "module_id", nests.objects([module] * rows))
        return frame

    with progress("Reading", contents.rows) as bar:
        for block in filter(None, contents.blocks):
            joined = pandas.concat([frame_of(own.module, own.table) for own in block])
            frames.append(joined.iloc[merged_order(block)])
            bar.update(len(joined))
    if not frames:
        return pandas.DataFrame(
            columns=["eps_id", "t", "agent_id", "module_id", "priority", "batch_indexes"]
        )
    return pandas.concat(frames, ignore_index=True)


def _cells(values: Array) -> Array:
    if values.dtype == UNKNOWN:
        return np.full(len(values), None)
    return values if values.ndim == 1 else nests.objects(list(values))


def merged_order(block: list[ModuleRows]) -> Array:
    return np.concatenate([own.places for own in block]).argsort(kind="stable")
