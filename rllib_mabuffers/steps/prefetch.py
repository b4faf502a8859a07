"""Makes samples ahead of time, on a thread."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..core import options

T = TypeVar("T")

_MOST_AHEAD = 32
_PATIENCE = 5.0


def made_ahead(make: Callable[[], T], prefetch: Any) -> Generator[T, None, None]:
    """Yield results of `make` without end, while a thread makes the next `prefetch` of them.

    The thread starts with the first result, and ends when the generator does.
    """
    return _results(make, options.integer("prefetch", prefetch, 0, _MOST_AHEAD))


def _results(make: Callable[[], T], ahead: int) -> Generator[T, None, None]:
    pool = ThreadPoolExecutor(1, "rllib_mabuffers-batches")
    thread = pool.submit(threading.current_thread).result()
    try:
        pending = deque(pool.submit(make) for _ in range(ahead))
        while True:
            pending.append(pool.submit(make))
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        # The garbage collector may close a generator in any thread, even one that holds the
        # buffer's lock. So this must not wait for ever.
        if thread is not threading.current_thread():
            thread.join(_PATIENCE)
