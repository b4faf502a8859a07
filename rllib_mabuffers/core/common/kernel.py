"""How hot loops are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Compile `function` on first use. It releases the GIL and checks no bounds."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with contextlib.suppress(RuntimeError):  # Raised where no cache directory can be written.
        compiled._cache = KernelCache(function)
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


def _array_at(_typing_context: Any, address: Any, length: Any, like: Any) -> Any:
    kind = numba.types.Array(like.dtype, 1, "C")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        width = context.get_constant(numba.intp, like.dtype.bitwidth // 8)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[width], itemsize=width, meminfo=None
        )
        return array._getvalue()

    return kind(numba.int64, numba.intp, like), generate


array_at: Callable[[int, int, Any], Any] = intrinsic(_array_at)
"""In a kernel, the `length` elements at `address`, with the dtype of the array `like`."""
