"""D4RL-style HDF5 files, with one flat array for each column, and the check of any HDF5 file."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...core import Data
from ..dataset import Batch, Source, Wanted, library
from ..lookalikes import could_be_a_space
from ..naming import OURS, Naming
from . import arrays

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


def is_hdf5(path: Path) -> bool:
    return bool(library("h5py", "an HDF5 file").is_hdf5(path))


def read(path: Path, naming: Naming, allow_pickle: bool) -> Source:
    check(path, allow_pickle)
    h5py = library("h5py", "an HDF5 file")

    def batches(wanted: Wanted) -> Iterator[Batch]:
        with h5py.File(path, "r") as file:
            columns = _columns(file, naming)
            groups = (n for n in file if n not in columns and isinstance(file.get(n), Mapping))
            others = tuple(f"{group}/{name}" for group in groups for name in file[group])
            yield from arrays.batches(columns, naming, wanted, has_extras=True, left_out=others)

    return Source(batches)


def _columns(file: Any, naming: Naming) -> Data:
    """The file's arrays, and of its groups those that are or could be one of our columns."""
    is_ours = Naming(None).wanted(OURS - {"infos"})
    columns = {
        name: node[()] if _is_flags(node) else node
        for name, node in file.items()
        if not isinstance(node, Mapping) or is_ours(name) or could_be_a_space(name)
    }
    for name in naming.mentioned:
        if re.split("[./]", name)[0] not in columns:
            place = name if name in file else name.replace(".", "/")
            columns |= {name: file[place]} if place in file else {}
    if not any(not isinstance(node, Mapping) and node.shape for node in columns.values()):
        raise ValueError(
            f"its layout is unknown: it has {list(file)[:9]}, and no flat columns. If it has a "
            "group for each episode, give a generator that yields a dict for each"
        )
    return columns


def _is_flags(node: Any) -> bool:
    """Those are small, and h5py is slow to read them in slices."""
    return not isinstance(node, Mapping) and node.ndim == 1 and node.dtype.kind == "b"
