"""Data frames, which read as the Parquet files that pandas would write of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from .. import arrow
from ..dataset import Batch, Wanted
from ..layout import Layout
from ..naming import Naming
from ..values import by_member
from . import arrays


def batches(
    frame: Any, naming: Naming, wanted: Wanted, allow_pickle: bool, episode: int | None = None
) -> Iterator[Batch]:
    layout = Layout.from_attrs(frame.attrs, allow_pickle)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    pairs = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    names = [".".join(map(str, n)).rstrip(".") if type(n) is tuple else str(n) for n, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are both named {max(names, key=names.count)!r}")
    if not len(frame):
        return
    is_infos = naming.wanted(["infos", "new_infos"])
    columns = {
        name: _values(series, keeps_dicts=layout is not None or is_infos(name))
        for name, (_, series) in zip(names, pairs, strict=True)
    }
    for batch in arrays.batches(columns, naming, wanted, episode=episode):
        yield batch._replace(layout=layout)


def _values(series: Any, keeps_dicts: bool) -> Any:
    if not isinstance(series.dtype, np.dtype) and series.dtype.name != "category":
        return arrow.to_values(pa.array(series))
    values, missing = series.to_numpy(), np.asarray(series.isna())
    if missing.any():
        return np.ma.MaskedArray(values, missing)
    return values if keeps_dicts or not isinstance(values[0], dict) else by_member(values)
