"""Numba's cache of compiled kernels, made so that it is never stale and never fatal."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


class KernelCache(FunctionCache):
    """A cache that any change to the core's source invalidates.

    Numba watches only a kernel's own file, but kernels include code from other files of the core.
    """

    _cache_file: Any

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), _core_digest()
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except Exception:  # A damaged file can fail in any way. Start afresh.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *args: Any) -> None:
        with contextlib.suppress(Exception):  # The kernel works, cached or not.
            super().save_overload(*args)


class _Files(IndexDataCacheFile):
    """Names each cache file by a hash of its key.

    Numba numbers the files instead, so processes that compile at the same time can store one
    signature's code under another's key.
    """

    def save(self, key: Any, data: Any) -> None:
        name = self._data_name(int(hashlib.sha256(repr(key).encode()).hexdigest()[:15], 16))
        self._save_data(name, data)
        self._save_index(self._load_index() | {key: name})


@functools.cache
def _core_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
