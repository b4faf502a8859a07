"""Converts the links of format 1, which were 64-bit positions and not 32-bit distances."""

from collections.abc import Iterator

import numpy as np

from ..common.dumps import Dump, Stream
from ..common.nests import Array
from .links import LINKS, MOST, NEXT, PREVIOUS, STEP


def upgraded(table: Dump) -> Dump:
    """A table's dump with links in the current form."""
    return table | {"groups": [own | {"rows": _upgraded(own["rows"])} for own in table["groups"]]}


def _upgraded(rows: Dump) -> Dump:
    old = rows["columns"].get(LINKS, {}).get("values")
    if old is None or old.dtype != np.int64 or old.shape[1:] != (5,):
        return rows

    def chunks() -> Iterator[Array]:
        first = rows["head"]
        for chunk in old.chunks():
            links, positions = chunk.copy(), np.arange(first, first + len(chunk))
            for link in (NEXT, PREVIOUS):
                links[:, link] = abs(chunk[:, link] - positions) * (chunk[:, link] >= 0)
            links[:, STEP] = chunk[:, STEP].clip(max=MOST)
            first += len(chunk)
            yield links.astype(np.int32)

    column = {"kind": "array", "values": Stream(np.dtype(np.int32), old.shape, chunks)}
    return rows | {"columns": rows["columns"] | {LINKS: column}}
