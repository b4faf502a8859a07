"""How hot loops are compiled.

With ``NUMBA_DISABLE_JIT=1``, which debuggers and coverage tools set, they run as plain Python. So
each helper that only the compiler understands has a plain twin, at the end of this file.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic
from numba.np.unsafe.ndarray import to_fixed_tuple

from .kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

IS_COMPILED = not numba.config.DISABLE_JIT


class _Kernel(CPUDispatcher):
    """What `numba.njit` returns, with our own cache."""

    def enable_caching(self) -> None:
        self._cache = KernelCache(self.py_func)


def kernel(function: F) -> F:
    """Compile `function` on first use. It releases the GIL and checks no bounds."""
    if not IS_COMPILED:
        return _interpreted(function)
    settings = {"nopython": True, "nogil": True, "error_model": "numpy", "boundscheck": None}
    compiled = _Kernel(function, targetoptions=settings)
    with contextlib.suppress(RuntimeError):  # Raised where no cache directory can be written.
        compiled.enable_caching()
    return cast(F, compiled)


_interpreting = threading.local()
_NUMBA_TYPES: dict[type, Any] = {int: np.int64, float: np.float64}


def _interpreted(function: F) -> F:
    """`function` as plain Python, with the numbers of compiled code.

    Python's numbers go in as 64-bit ones, so that they widen the narrow values that they meet.
    Overflow and division by zero are silent. A caller that is no kernel gets Python's numbers back.
    """

    def typed(value: Any) -> Any:
        return _NUMBA_TYPES[type(value)](value) if type(value) in _NUMBA_TYPES else value

    def untyped(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(untyped, value))
        return value.item() if isinstance(value, np.generic) else value

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if getattr(_interpreting, "in_kernel", False):
            return function(*map(typed, args), **keywords)
        try:
            _interpreting.in_kernel = True
            with np.errstate(all="ignore"):
                return untyped(function(*map(typed, args), **keywords))
        finally:
            _interpreting.in_kernel = False

    vars(call)["py_func"] = function
    return cast(F, call)


def _prefetch(_typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        i32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, keep_in_cache, is_data = i32(0), i32(3), i32(1)
        builder.call(function, [address, for_reading, keep_in_cache, is_data])

    return numba.void(array, index), generate


prefetch: Callable[[Any, int], None] = intrinsic(_prefetch)
"""In a kernel, start loading the cache line of a contiguous array's flat element."""


def _copy_rows(
    _typing_context: Any, source: Any, row: Any, target: Any, into: Any, count: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        starts = []
        for place in (2, 0):
            array = context.make_array(signature.args[place])(context, builder, args[place])
            width = builder.extract_value(array.shape, 1)
            starts.append(builder.gep(array.data, [builder.mul(args[place + 1], width)]))
        cgutils.raw_memcpy(builder, *starts, builder.mul(args[4], width), 1)

    return numba.void(source, numba.int64, target, numba.int64, numba.int64), generate


copy_rows: Callable[[Any, int, Any, int, int], None] = intrinsic(_copy_rows)
"""In a kernel, copy `count` rows from `row` on to `into`, between contiguous matrices of bytes."""


def _copy_words(_typing_context: Any, source: Any, target: Any, count: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        into, start = (builder.inttoptr(args[place], cgutils.voidptr_t) for place in (1, 0))
        cgutils.raw_memcpy(builder, into, start, args[2], 8)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


copy_words: Callable[[int, int, int], None] = intrinsic(_copy_words)
"""In a kernel, copy `count` 64-bit words from the address `source` to the address `target`."""


def _typed_pointer(_typing_context: Any, address: Any, like: Any) -> Any:
    kind = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(numba.int64, like), generate


_pointer = intrinsic(_typed_pointer)


def _array_at(address: int, length: int, like: Any) -> Any:
    return numba.carray(_pointer(address, like), length)


array_at: Callable[[int, int, Any], Any] = numba.njit(inline="always")(_array_at)
"""In a kernel, the `length` elements at `address`, with the dtype of the array `like`."""

as_tuple: Callable[[Any, int], tuple[Any, ...]] = to_fixed_tuple
"""In a kernel, an array of constant `length` as a tuple, which can stay in registers."""


def _plain_prefetch(array: Any, index: int) -> None:
    """A prefetch changes only the speed."""


def _plain_copy_rows(source: Any, row: int, target: Any, into: int, count: int) -> None:
    target[into : into + count] = source[row : row + count]


def _plain_copy_words(source: int, target: int, count: int) -> None:
    ctypes.memmove(int(target), int(source), 8 * int(count))


def _plain_array_at(address: int, length: int, like: Any) -> Any:
    content = (ctypes.c_char * (int(length) * like.itemsize)).from_address(int(address))
    return np.frombuffer(content, like.dtype)


def _plain_as_tuple(array: Any, length: int) -> tuple[Any, ...]:
    return tuple(array[:length])


if not IS_COMPILED:
    prefetch, copy_rows, copy_words = _plain_prefetch, _plain_copy_rows, _plain_copy_words
    array_at, as_tuple = _plain_array_at, _plain_as_tuple
