"""Python objects as bytes, which makes a deep and compact copy of them.

A cell is empty for ``{}``, MessagePack for plain values, and otherwise a pickle behind a
byte that MessagePack never uses. So one byte tells whether decoding can run code.
"""

import pickle
from typing import Any

import cloudpickle
import msgpack
import numpy as np

_PICKLE = b"\xc1"
_TUPLE, _ARRAY, _SCALAR, _SET, _BIG_INT = range(5)


def encode(value: Any) -> bytes:
    """The cell for `value`."""
    if type(value) is dict and not value:
        return b""
    try:
        return _pack(value)
    except (TypeError, ValueError, RecursionError):
        pass
    try:
        # Protocol 5 would keep arrays from Ray's object store read-only.
        return _PICKLE + bytes(cloudpickle.dumps(value, protocol=4))
    except Exception as error:
        raise ValueError(f"holds an object that cannot be copied ({error})") from error


def decode(cell: bytes) -> Any:
    """A fresh copy of the value in `cell`."""
    if not cell:
        return {}
    return pickle.loads(cell[1:]) if is_pickled(cell) else _unpack(cell)


def is_pickled(cell: bytes) -> bool:
    """Whether decoding `cell` can run code."""
    return cell.startswith(_PICKLE)


def _pack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_extend, strict_types=True))


def _unpack(cell: bytes) -> Any:
    return msgpack.unpackb(cell, ext_hook=_restore, strict_map_key=False)


def _extend(value: Any) -> Any:
    if type(value) is tuple or type(value) is set:
        return msgpack.ExtType(_TUPLE if type(value) is tuple else _SET, _pack(list(value)))
    if type(value) is int:
        return msgpack.ExtType(_BIG_INT, _pack(hex(value)))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind not in "OVT":
            fields = [array.dtype.str, list(array.shape), array.tobytes()]
            return msgpack.ExtType(_ARRAY if array is value else _SCALAR, _pack(fields))
    raise TypeError(type(value))


def _restore(code: int, packed: bytes) -> Any:
    fields = _unpack(packed)
    if code in (_TUPLE, _SET):
        return tuple(fields) if code == _TUPLE else set(fields)
    if code == _BIG_INT:
        return int(fields, 16)
    dtype, shape, content = fields
    array = np.frombuffer(content, dtype).reshape(shape)
    return array.copy() if code == _ARRAY else array[()]
