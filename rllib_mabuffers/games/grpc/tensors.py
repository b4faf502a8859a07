"""Arrays as TensorFlow's TensorProto, and back. Sizes are checked before memory is taken."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import Array

BFLOAT16 = 14
"""The code of a dtype that NumPy lacks. Its values are the upper halves of float32 ones."""

_KINDS: dict[int, tuple[np.dtype[Any], str]] = {
    1: (np.dtype("<f4"), "float_val"),
    2: (np.dtype("<f8"), "double_val"),
    3: (np.dtype("<i4"), "int_val"),
    4: (np.dtype("u1"), "int_val"),
    5: (np.dtype("<i2"), "int_val"),
    6: (np.dtype("i1"), "int_val"),
    9: (np.dtype("<i8"), "int64_val"),
    10: (np.dtype("?"), "bool_val"),
    BFLOAT16: (np.dtype("<f4"), "half_val"),
    17: (np.dtype("<u2"), "int_val"),
    19: (np.dtype("<f2"), "half_val"),
    22: (np.dtype("<u4"), "uint32_val"),
    23: (np.dtype("<u8"), "uint64_val"),
}
_CODES = {dtype: code for code, (dtype, _) in _KINDS.items() if code != BFLOAT16}
_LISTS = sorted({name for _, name in _KINDS.values()})
_MAX_AXES = 32


class TooLarge(ValueError):
    """A request is over one of the server's limits."""


def encode(name: str, array: Any, tensor: Any) -> None:
    """Fill the empty message `tensor` from `array`."""
    array = _sendable(name, array)
    tensor.dtype = _CODES[array.dtype]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    tensor.tensor_content = array.tobytes()


def encode_rows(name: str, array: Any, tensors: Any) -> None:
    """Fill the empty repeated field `tensors` with each row of `array`."""
    array = _sendable(name, array)
    encode(name, array[0, ...], first := tensors.add())
    code, shape = first.dtype, first.tensor_shape
    for row in array[1:]:
        tensors.add(dtype=code, tensor_shape=shape, tensor_content=row.tobytes())


def _sendable(name: str, array: Any) -> Array:
    if not isinstance(array, np.ndarray) or array.dtype.newbyteorder("<") not in _CODES:
        found = array.dtype if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        dtypes = ", ".join(dtype.name for dtype in _CODES)
        raise ValueError(f"{name} must be one array of {dtypes} to go over gRPC, got {found}")
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def decode(name: str, tensor: Any, limit: int) -> Array:
    """A new array, of at most `limit` bytes, from `tensor`."""
    return decode_rows(name, [tensor], limit)[0, ...]


def decode_rows(name: str, tensors: Sequence[Any], limit: int) -> Array:
    """A new array, of at most `limit` bytes, with a row from each of `tensors`."""
    if not tensors:
        raise ValueError(f"{name} is empty")
    codes = {tensor.dtype for tensor in tensors}
    if unknown := codes - _KINDS.keys():
        raise ValueError(f"{name} has dtype {min(unknown)}, expected one of {list(_KINDS)}")
    dtype = np.result_type(*(_KINDS[code][0] for code in sorted(codes)))
    described = tensors[0].tensor_shape
    shape = _shape(name, described)
    size = len(tensors) * math.prod(max(1, n) for n in shape) * dtype.itemsize
    if size > limit:
        raise TooLarge(f"{name} would take {size:,} bytes once decoded, over the limit {limit:,}")
    for tensor in tensors:
        if tensor.tensor_shape != described and _shape(name, tensor.tensor_shape) != shape:
            raise ValueError(f"{name} has shapes {shape} and {_shape(name, tensor.tensor_shape)}")

    count = math.prod(shape)
    contents = [tensor.tensor_content for tensor in tensors]
    as_stored = len(codes) == 1 and dtype.kind != "b" and BFLOAT16 not in codes
    if as_stored and {*map(len, contents)} == {count * dtype.itemsize}:
        return np.frombuffer(bytearray().join(contents), dtype).reshape(len(tensors), *shape)
    rows = np.zeros((len(tensors), count), dtype)
    for row, tensor, content in zip(rows, tensors, contents, strict=True):
        if len(values := _values(name, tensor, content, count)):
            row[: len(values)], row[len(values) :] = values, values[-1]
    return rows.reshape(len(tensors), *shape)


def _shape(name: str, described: Any) -> tuple[int, ...]:
    if described.unknown_rank or len(described.dim) > _MAX_AXES:
        raise ValueError(f"{name} must have a known rank of at most {_MAX_AXES}")
    shape = tuple(dim.size for dim in described.dim)
    if min(shape, default=0) < 0:
        raise ValueError(f"{name} has a negative size in its shape {shape}")
    return shape


def _values(name: str, tensor: Any, content: bytes, count: int) -> Array:
    """The values stored in a tensor of `count` elements.

    There may be fewer than `count`. By TensorFlow's convention, the last one then repeats.
    """
    if tensor.dtype == BFLOAT16:
        halves = _read(name, tensor, content, count, np.dtype("<u2"))
        return (halves.astype(np.uint32) << 16).view(np.float32)
    return _read(name, tensor, content, count, _KINDS[tensor.dtype][0])


def _read(name: str, tensor: Any, content: bytes, count: int, dtype: np.dtype[Any]) -> Array:
    """A tensor's content, or else its list of values, as `dtype`."""
    field = _KINDS[tensor.dtype][1]
    kind = "bfloat16" if tensor.dtype == BFLOAT16 else dtype
    if content:
        if len(content) != count * dtype.itemsize:
            expected = count * dtype.itemsize
            raise ValueError(f"{name} has {len(content)} bytes of content, expected {expected}")
        if dtype.kind == "b":
            return np.frombuffer(content, np.uint8).astype(bool)
        return np.frombuffer(content, dtype)
    listed = getattr(tensor, field)
    if len(listed) > count:
        raise ValueError(f"{name} lists {len(listed)} values, but its shape holds {count}")
    if not listed and any(getattr(tensor, other) for other in _LISTS):
        raise ValueError(f"{name} has dtype {kind}, whose values belong in {field}")
    if field not in ("int_val", "half_val"):
        return np.fromiter(listed, dtype, len(listed))
    given = np.fromiter(listed, np.int32, len(listed))
    values = given.astype("<u2" if field == "half_val" else dtype)
    if not np.array_equal(values, given):
        raise ValueError(f"{name} lists a value that does not fit in {kind}")
    return values.view(dtype)
