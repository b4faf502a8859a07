"""Keeps what an import is not ready for in a temporary file, and not in memory."""

import os
import pickle
import tempfile
from typing import Any, Self

import cloudpickle


class Spool:
    """Values that are written once, and read back in any order. The file is made on first use."""

    def __init__(self, directory: str | None) -> None:
        self.directory, self.size = directory, 0
        self._file: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    def put(self, value: Any) -> int:
        """Returns the place for `get`."""
        if self._file is None:
            if self.directory is not None:
                os.makedirs(self.directory, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self.directory)  # noqa: SIM115
        place = self._file.seek(self.size)
        cloudpickle.dump(value, self._file)
        self.size = self._file.tell()
        return int(place)

    def get(self, place: int) -> Any:
        self._file.seek(place)
        return pickle.load(self._file)
