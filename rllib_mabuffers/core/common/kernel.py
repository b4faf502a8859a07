"""How hot loops are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from .kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])


class _Kernel(CPUDispatcher):
    """What `numba.njit` returns, with our own cache."""

    def enable_caching(self) -> None:
        self._cache = KernelCache(self.py_func)


def kernel(function: F) -> F:
    """Compile `function` on first use. It releases the GIL and checks no bounds."""
    settings = {"nopython": True, "nogil": True, "error_model": "numpy", "boundscheck": None}
    compiled = _Kernel(function, targetoptions=settings)
    with contextlib.suppress(RuntimeError):  # Raised where no cache directory can be written.
        compiled.enable_caching()
    return cast(F, compiled)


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


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def array_at(address: int, length: int, like: Any) -> Any:
    """In a kernel, the `length` elements at `address`, with the dtype of the array `like`."""
    return numba.carray(_pointer(address, like), length)
