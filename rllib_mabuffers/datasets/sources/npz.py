"""NumPy's `.npz` files. `np.load` would read each array whole."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...core import Array, refusals
from ..dataset import Batch, Source, Wanted
from ..naming import Naming
from . import arrays


def read(path: Path, naming: Naming, allow_pickle: bool) -> Source:
    def batches(wanted: Wanted) -> Iterator[Batch]:
        with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as files:
            columns = {
                name.removesuffix(".npy"): column(name, files.enter_context(archive.open(name)))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
            yield from arrays.batches(columns, naming, wanted, has_extras=True)

    def column(name: str, file: IO[bytes]) -> Any:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype.hasobject and not allow_pickle:
                raise refusals.PickleRefused(repr(name))
            if not (dtype.hasobject or is_transposed):
                return _Stored(file, shape, dtype)
        file.seek(0)
        values = np.lib.format.read_array(file, allow_pickle=allow_pickle)
        return values.item() if values.dtype.hasobject and not values.ndim else values

    return Source(batches)


class _Stored:
    """An array in an open file. Reading it through has `zipfile` verify its checksum."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self._file, self._start = shape, dtype, file, file.tell()

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self._file.tell() != (place := self._start + start * width):
            self._file.seek(place)
        content = bytearray(self._file.read((stop - start) * width))
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])
