"""Holds interrupts back while the parts of one change are sent to several shards."""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def uninterrupted(step: Callable[[], _Result]) -> _Result:
    """Run `step`, and only then the handlers of any SIGINT or SIGTERM that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():
        return step()
    found = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    handlers = {number: handler for number, handler in found.items() if callable(handler)}
    arrived, holding = [], True

    def hold(number: Any, frame: Any) -> None:
        if holding:
            arrived.append((number, frame))
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        return step()
    finally:
        holding = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
