"""D4RL-style HDF5 files, with one flat array for each column, and the check of any HDF5 file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..core import Data, nests
from .dataset import BLOCK_BYTES, FLAGS, KNOWN, LAST, Block, Dataset, flags, library, standard

_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}
"""gzip, shuffle, Fletcher-32, SZIP, n-bit, scale-offset and LZF. Others make HDF5 load plugins."""


def check(path: Path, allow_pickle: bool) -> None:
    """Refuse a file that refers to another, or without `allow_pickle`, needs a plugin.

    It follows no links and reads no values. A soft link needs no check of its own, because it can
    only lead to another link in the file.
    """
    h5py = library("h5py", "an HDF5 file")

    def outside(how: str) -> str:
        return f"{how}, which refers to another file. Copy the values into the file itself"

    def fault(file: Any, name: bytes, kind: int) -> str | None:
        if kind != h5py.h5l.TYPE_HARD:
            return None if kind == h5py.h5l.TYPE_SOFT else outside("is an external link")
        if not isinstance(array := h5py.h5o.open(file.id, name), h5py.h5d.DatasetID):
            return None
        layout = array.get_create_plist()
        if layout.get_external_count():
            return outside("has external storage")
        if layout.get_layout() == h5py.h5d.VIRTUAL and any(
            layout.get_virtual_filename(n) != "." for n in range(layout.get_virtual_count())
        ):
            return outside("is a virtual data set")
        # h5py takes the dtype of an opaque type from its tag, even if that makes bytes pointers.
        if b"NUMPY:" in array.get_type().encode() and array.dtype.hasobject:
            return "has raw bytes that claim to be Python objects. Store numbers or text instead"
        filters = {layout.get_filter(n)[0] for n in range(layout.get_nfilters())}
        if not allow_pickle and (plugins := filters - _BUILT_IN_FILTERS):
            return (
                f"needs the plugin for filter {min(plugins)}, which would run its code. Compress "
                "it with gzip instead, or pass allow_pickle=True if you trust it"
            )
        return None

    links: list[tuple[bytes, int]] = []
    with h5py.File(path, "r") as file:
        file.id.links.visit(lambda name, about: links.append((name, about.type)), info=True)
        for name, kind in links:
            if found := fault(file, name, kind):
                raise ValueError(f"{name.decode(errors='replace')!r} {found}")


def read(path: Path, allow_pickle: bool) -> Dataset:
    check(path, allow_pickle)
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
