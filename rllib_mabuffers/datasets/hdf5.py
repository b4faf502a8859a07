"""D4RL-style HDF5 files: one flat array for each column."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core import Data, nests
from .dataset import BLOCK_BYTES, FLAGS, KNOWN, LAST, Block, Dataset, flags, library, standard


def read(path: Path) -> Dataset:
    h5py = library("h5py", "an HDF5 file")

    def columns(file: Any) -> Data:
        def nest(node: Any) -> Any:
            return {key: nest(node[key]) for key in node} if isinstance(node, h5py.Group) else node

        if not file.keys() & KNOWN:
            raise ValueError(f"its layout is unknown: it has {list(file)[:9]}, and no D4RL column")
        table = standard({name: nest(file[name]) for name in file if name in KNOWN})
        rows = table["rewards"].shape[:1]
        others = {name: file[name] for name in file if name not in KNOWN}
        return table | {
            n: own for n, own in others.items() if getattr(own, "shape", ())[:1] == rows
        }

    with h5py.File(path, "r") as file:
        table = columns(file)
        rows = len(table["rewards"])
        row_bytes = sum(leaf.nbytes for leaf in nests.leaves(table)) // max(1, rows)
        marks = {name: flags(name, table[name][()]) for name in table.keys() & FLAGS}
    last = marks[LAST] if LAST in marks else np.any([np.zeros(rows, bool), *marks.values()], axis=0)
    # A block stops at the first episode's end after each multiple of its size. With ids, an
    # episode's rows may lie anywhere.
    ends, size = np.append(np.flatnonzero(last) + 1, rows), max(1, BLOCK_BYTES // max(1, row_bytes))
    size = rows + 1 if table.keys() & {"eps_id", "agent_id", "t"} else size
    stops = np.union1d(ends[ends.searchsorted(np.arange(size, rows, size))], rows).tolist()

    def blocks() -> Iterator[Block]:
        with h5py.File(path, "r") as file:
            table = columns(file) | marks
            for start, stop in zip([0, *stops], stops, strict=False):
                yield [nests.select(table, slice(start, stop))]

    return Dataset(blocks, rows)
