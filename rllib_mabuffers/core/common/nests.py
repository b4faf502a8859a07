"""Batches of rows: a dict of columns, each an array or a nest of dicts and tuples of arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from . import casting
from .kernel import kernel

Array = npt.NDArray[Any]
Data = dict[str, Any]

PRIVATE = "@"
"""The prefix of internal columns' names, which users are not shown."""


def as_values(raw: Any) -> Any:
    """One column as arrays, without copying what is an array already."""
    if type(raw) is np.ndarray:
        return raw
    if isinstance(raw, Mapping):
        return {key: as_values(value) for key, value in raw.items()}
    if isinstance(raw, tuple):
        return tuple(as_values(value) for value in raw)
    try:
        values = as_array(raw)
    except ValueError:  # Ragged rows.
        return objects(raw)
    if type(raw) is list and values.dtype.kind in "USf" and len(set(map(type, raw))) > 1:
        # In a list of mixed types, NumPy may turn a number into text or round a large integer.
        # A column refuses such rows when they are added one by one, so `join` checks these too.
        join([as_array(row)[None] for row in raw])
    return values


def as_array(raw: Any) -> Array:
    """As `np.asarray`, also for torch tensors that need grad, are on a GPU or are bfloat16."""
    if hasattr(raw, "detach"):
        raw = raw.detach().cpu()
        raw = raw.float() if str(raw.dtype) == "torch.bfloat16" else raw
    elif type(raw) in (list, tuple) and raw and hasattr(raw[0], "detach"):
        raw = [as_array(row) for row in raw]
    return np.asarray(raw)


def as_bytes(values: Array) -> Array:
    """A contiguous array that is not empty, viewed as a row of bytes for each of its rows."""
    return values.reshape(len(values), -1).view(np.uint8)


def unbatched(values: Any) -> list[Any]:
    """A column as a list of rows."""
    if isinstance(values, dict):
        members = zip(*map(unbatched, values.values()), strict=True)
        return [dict(zip(values, row, strict=True)) for row in members]
    if isinstance(values, tuple):
        return list(zip(*map(unbatched, values), strict=True))
    return list(values)


def objects(items: Sequence[Any]) -> Array:
    """A flat object array of `items`, whatever they are."""
    return np.fromiter(items, object, len(items))


def leaves(values: Any) -> Iterator[Array]:
    """The arrays of a nest."""
    if isinstance(values, dict | tuple):
        for child in values.values() if isinstance(values, dict) else values:
            yield from leaves(child)
    else:
        yield values


def map_leaves(function: Callable[..., Any], values: Any, *others: Any) -> Any:
    """Apply `function` to each array of a nest, and its counterparts in `others`."""
    if isinstance(values, dict):
        return {k: map_leaves(function, v, *(o[k] for o in others)) for k, v in values.items()}
    if isinstance(values, tuple):
        return tuple(map_leaves(function, *group) for group in zip(values, *others, strict=True))
    return function(values, *others)


def select(values: Any, index: Any) -> Any:
    """The rows at `index`, of a column or of a dict of columns."""
    if type(values) is np.ndarray:
        return values[index]
    if isinstance(values, dict):
        return {key: select(child, index) for key, child in values.items()}
    if isinstance(values, tuple):
        return tuple(select(child, index) for child in values)
    return values[index]


def row_shape(values: Any) -> Any:
    """A column's structure, with the shape of one row in place of each array."""
    return list(values.shape[1:]) if type(values) is np.ndarray else map_leaves(row_shape, values)


def same_types(values: Any, others: Any) -> bool:
    """Whether two columns of one structure have the same dtypes."""
    return all(leaves(map_leaves(lambda leaf, other: leaf.dtype == other.dtype, values, others)))


def assign(target: Any, index: Any, values: Any) -> None:
    """``target[index] = values``, for nests."""
    map_leaves(lambda into, leaf: into.__setitem__(index, leaf), target, values)


def overlaid(target: Any, places: Any, values: Any) -> Any:
    """`target` with `values` at `places`. It is changed in place, unless it needs a wider dtype."""
    if type(target) is not np.ndarray:
        return map_leaves(lambda into, leaf: overlaid(into, places, leaf), target, values)
    if target.dtype != values.dtype:
        target = target.astype(np.result_type(target, values))
    target[places] = values
    return target


def join(arrays: Sequence[Array]) -> Array:
    """Concatenate, refusing a mix of dtypes that a column would refuse in separate adds."""
    dtype = arrays[0].dtype
    if all(array.dtype == dtype for array in arrays):
        return np.concatenate(arrays)
    return np.concatenate(arrays, dtype=casting.common(arrays), casting="unsafe")


@kernel
def ranges(starts: Array, lengths: Array) -> Array:
    """The ranges with these starts and lengths, end to end."""
    positions = np.empty(lengths.sum(), np.int64)
    done = 0
    for i in range(len(starts)):
        for offset in range(lengths[i]):
            positions[done] = starts[i] + offset
            done += 1
    return positions
