"""Python objects as bytes, which makes a deep and compact copy of them.

The encoding is empty for ``{}``, MessagePack for plain values, and otherwise a pickle prefixed with
a byte that MessagePack never uses. So the first byte tells whether decoding can run code.
"""

import functools
import pickle
from typing import Any

import cloudpickle
import msgpack
import msgpack.fallback
import numpy as np

MOST_NESTING = 100
"""How deep tuples and sets may lie within each other."""

_PICKLE = b"\xc1"
_TUPLE, _ARRAY, _SCALAR, _SET, _BIG_INT = range(5)
_MOST_NATIVE_NESTING = 8  # Each level of MessagePack's C decoder takes 40 kB of the C stack.


class Uncopyable(ValueError):
    """A value can be neither packed nor pickled."""


class _TooDeep(Exception):
    pass


def encode(value: Any) -> bytes:
    """`value` as bytes. Raises `Uncopyable` if it can be neither packed nor pickled."""
    if type(value) is dict and not value:
        return b""
    try:
        return _pack(value, 0)
    except _TooDeep:
        raise ValueError(f"holds tuples or sets nested more than {MOST_NESTING} deep") from None
    except (TypeError, ValueError, RecursionError):
        pass
    try:
        # Protocol 5 would keep arrays from Ray's object store read-only.
        return _PICKLE + bytes(cloudpickle.dumps(value, protocol=4))
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
            raise ValueError("holds values that are nested too deep to be copied") from None
        raise Uncopyable(f"holds an object that cannot be copied ({error})") from error


def without_uncopyable(value: Any, dropped: list[Any]) -> Any:
    """A dict less the entries, at any depth, that `encode` refuses. `dropped` gets their keys."""
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, member in value.items():
        try:
            encode(member)
            kept[key] = member
        except Uncopyable:
            if isinstance(member, dict):
                kept[key] = without_uncopyable(member, dropped)
            else:
                dropped.append(key)
    return kept


def decode(encoded: bytes) -> Any:
    """A fresh copy of the value in `encoded`. For bytes from a file, check `is_pickled` first."""
    if not encoded:
        return {}
    return pickle.loads(encoded[1:]) if is_pickled(encoded) else _unpack(encoded, 0)


def is_pickled(encoded: bytes) -> bool:
    """Whether decoding `encoded` can run code."""
    return encoded.startswith(_PICKLE)


def _pack(value: Any, depth: int) -> bytes:
    return bytes(msgpack.packb(value, default=functools.partial(_extend, depth), strict_types=True))


def _unpack(encoded: bytes, depth: int) -> Any:
    decoder = msgpack if depth < _MOST_NATIVE_NESTING else msgpack.fallback
    return decoder.unpackb(
        encoded, ext_hook=functools.partial(_restore, depth), strict_map_key=False
    )


def _extend(depth: int, value: Any) -> Any:
    if type(value) is tuple or type(value) is set:
        if depth == MOST_NESTING:
            raise _TooDeep
        code = _TUPLE if type(value) is tuple else _SET
        return msgpack.ExtType(code, _pack(list(value), depth + 1))
    if type(value) is int:
        return msgpack.ExtType(_BIG_INT, _pack(hex(value), depth))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if array.dtype.kind not in "OVT":
            fields = [array.dtype.str, list(array.shape), array.tobytes()]
            return msgpack.ExtType(_ARRAY if array is value else _SCALAR, _pack(fields, depth))
    raise TypeError(type(value))


def _restore(depth: int, code: int, packed: bytes) -> Any:
    fields = _unpack(packed, depth + 1)
    if code in (_TUPLE, _SET):
        return tuple(fields) if code == _TUPLE else set(fields)
    if code == _BIG_INT:
        return int(fields, 16)
    dtype, shape, content = fields
    array = np.frombuffer(content, dtype).reshape(shape)
    return array.copy() if code == _ARRAY else array[()]
