"""Encoded objects in a dump: one stream of their lengths, and one of their bytes end to end.

Writing and reading both go batch by batch, so that few objects are in memory twice.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..common.dumps import Dump, Stream
from ..common.nests import Array
from ..common.object_codec import is_pickled
from ..common.refusals import PickleRefused

_BATCH_BYTES = 1 << 20


def to_dump(batches: Callable[[], Iterable[list[bytes]]]) -> Dump:
    """The dump of some encoded objects. Each call of `batches` must yield all of them again."""

    def lengths() -> Iterator[Array]:
        return (np.fromiter(map(len, batch), np.int64, len(batch)) for batch in batches())

    def contents() -> Iterator[Array]:
        for batch, sizes in zip(batches(), lengths(), strict=True):
            for segment in _batch_slices(sizes):
                yield np.frombuffer(b"".join(batch[segment]), np.uint8)

    count = sum(map(len, batches()))
    total = sum(sum(map(len, batch)) for batch in batches())
    return {
        "pickled": total > 0 and any(any(map(is_pickled, batch)) for batch in batches()),
        "lengths": Stream(np.dtype(np.int64), (count,), lengths),
        "cells": Stream(np.dtype(np.uint8), (total,), contents),
    }


def from_dump(dump: Dump) -> Iterator[list[bytes]]:
    """The encoded objects of a dump, in batches.

    All that a column loads passes through here, so this is where its pickles are refused.
    """
    encoded = dump["cells"].expect(np.uint8, len(dump["cells"]))
    contents, left, rest = iter(encoded.chunks()), len(encoded), b""
    for sizes in dump["lengths"].expect(np.int64, len(dump["lengths"])).chunks():
        if sizes.min() < 0 or sizes.max() > left or (left := left - int(sizes.sum())) < 0:
            raise ValueError("an object column's lengths do not match its cells")
        for segment in _batch_slices(sizes):
            bounds = [0, *np.cumsum(sizes[segment]).tolist()]
            chunks, size = [rest], len(rest)
            while size < bounds[-1]:
                chunks.append(next(contents).tobytes())
                size += len(chunks[-1])
            block = b"".join(chunks)
            batch = [block[bounds[i] : bounds[i + 1]] for i in range(len(bounds) - 1)]
            if any(map(is_pickled, batch)):
                if not dump["pickled"]:
                    raise ValueError("an object column holds a pickle that it does not declare")
                if not encoded.may_hold_pickles:
                    raise PickleRefused("it")
            rest = block[bounds[-1] :]
            yield batch
    if left or any(len(chunk) for chunk in contents):
        raise ValueError("an object column's lengths do not match its cells")


def _batch_slices(sizes: Array) -> Iterator[slice]:
    """Split objects of these `sizes` into consecutive batches of roughly a megabyte."""
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BATCH_BYTES, prepend=0)).tolist()
    bounds = sorted({0, *cuts, len(sizes)})
    return map(slice, bounds, bounds[1:])
