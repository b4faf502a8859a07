"""Keeps threads, signal handlers and forks from seeing a change half made."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in slow enum conversions.
import ctypes
import os
import signal
import struct
import threading
import weakref
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, NoReturn

_NAMES = "INT TERM HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU URG TSTP BREAK"
_SIGNALS = [int(getattr(signal, f"SIG{n}")) for n in _NAMES.split() if hasattr(signal, f"SIG{n}")]
"""The signals by which people, timers and job schedulers interrupt a program."""

_sigaction: Callable[..., object] = (
    ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: None
)
"""C's ``sigaction(number, new, old)``. Windows has no such state to keep."""
_ACTION_BYTES = 256
_action_fields = struct.Struct("16s120x4s").unpack_from
"""The handler, mask and flags of a ``struct sigaction``. On Linux the bytes between are garbage."""


class _DeferringHandler:
    """Replaces a signal's handler inside a `Guard`, and records the signal for later.

    At other times it calls the handler, so no harm is done if an exception leaves it in place.

    Setting a Python handler also resets the signal's *action* in the operating system. That would
    drop a native handler, such as `faulthandler`'s, and the effect of `signal.siginterrupt`. So an
    action that is not Python's usual one is put back after each swap.
    """

    def __init__(self, number: int, handler: Any) -> None:
        self.number = number
        self.handler: Any = handler.handler if isinstance(handler, _DeferringHandler) else handler
        self.action = ctypes.create_string_buffer(_ACTION_BYTES)
        """The signal's action, as it was before the latest swap."""
        self.is_unusual = False
        """Whether `action` differs from `usual`."""
        usual = ctypes.create_string_buffer(_ACTION_BYTES)
        _sigaction(number, None, self.action)
        try:
            _signal.signal(number, handler)
        finally:
            _sigaction(number, self.action, usual)
        self.usual = _action_fields(usual)
        """The fields of the action that setting a Python handler leaves behind."""

    def swap(self, handler: Any) -> None:
        """Set the signal's Python handler, and leave it with `action`."""
        try:
            _signal.signal(self.number, handler)
        finally:
            _sigaction(self.number, self.action, None)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _main.depth:
            _main.arrived[number] = self.handler, frame
        else:
            self.handler(number, frame)


class _MainThread:
    """The signal state of the main thread, which is the only one in which Python runs handlers."""

    def __init__(self) -> None:
        self.ident = threading.main_thread().ident
        self.depth = 0
        """How many nested `Guard` blocks the main thread is in."""
        self.handlers: list[Any] = []
        self.deferring: list[_DeferringHandler] = []
        self.arrived: dict[int, tuple[Any, FrameType | None]] = {}

    def deliver(self) -> None:
        """Run the handlers of the signals that have arrived, even if one of them raises."""
        if self.arrived:
            number = next(iter(self.arrived))
            handler, frame = self.arrived.pop(number)
            try:
                handler(number, frame)
            finally:
                self.deliver()


_main = _MainThread()


class Guard:
    """A buffer's `lock`. As a context manager it takes the lock and defers signal handlers.

    Those run when the block ends, so a `KeyboardInterrupt` is raised there, and a handler that
    saves the buffer finds it whole. Blocking the signals would not do: any other thread could
    take them, and the handlers would still run in this one.
    """

    def __init__(self, *, holds_forks_back: bool = True) -> None:
        self.lock: Any = threading.RLock()
        self.has_files = False
        """Set once rows are in memory-mapped files, which a fork shares instead of copying."""
        if holds_forks_back:
            _guards.add(self)

    def __enter__(self) -> None:
        main = _main
        if get_ident() == main.ident:
            if not main.depth:
                handlers = list(map(_signal.getsignal, _SIGNALS))
                if handlers != main.handlers:
                    pairs = zip(_SIGNALS, handlers, strict=True)
                    deferring = [_DeferringHandler(*pair) for pair in pairs if callable(pair[1])]
                    main.deferring, main.handlers = deferring, handlers
                for wrapper in main.deferring:
                    _sigaction(wrapper.number, None, wrapper.action)
                    wrapper.is_unusual = _action_fields(wrapper.action) != wrapper.usual
                    if wrapper.is_unusual:
                        wrapper.swap(wrapper)
                    else:
                        _signal.signal(wrapper.number, wrapper)
            main.depth += 1
        try:
            self.lock.acquire()
        except BaseException:
            self._leave(holds_lock=False)
            raise

    def _leave(self, *_: object, holds_lock: bool = True) -> None:
        if holds_lock:
            self.lock.release()
        main = _main
        if get_ident() == main.ident:
            main.depth -= 1
            if not main.depth:
                try:
                    for wrapper in main.deferring:
                        if wrapper.is_unusual:
                            wrapper.swap(wrapper.handler)
                        else:
                            _signal.signal(wrapper.number, wrapper.handler)
                finally:
                    if main.arrived:
                        main.deliver()

    __exit__ = _leave


def signals_waiting() -> Guard:
    """A context that defers signal handlers, but blocks no other thread."""
    return Guard(holds_forks_back=False)


def waiting_signals() -> set[int]:
    """The signals whose handlers will run when this thread leaves its `Guard`."""
    return set(_main.arrived) if get_ident() == _main.ident else set()


class _ForkedLock:
    """The lock of a buffer whose files belong to another process."""

    def acquire(self) -> NoReturn:
        raise RuntimeError(
            "this buffer keeps its rows in storage_dir, where the process that it was forked from "
            "goes on changing them. Give this process a copy instead: pickle it, or save and load"
        )

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        """Never reached."""


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    """Wait for other threads' changes, which would stay half made in the child."""
    _forking.held = []
    for guard in list(_guards):
        if not isinstance(guard.lock, _ForkedLock):
            guard.lock.acquire()
            _forking.held.append(guard)


def _after_fork(in_child: bool) -> Callable[[], None]:
    def release() -> None:
        for guard in vars(_forking).pop("held", ()):
            guard.lock.release()
            if in_child and guard.has_files:
                guard.lock = _ForkedLock()
        if in_child and _main.ident != get_ident():
            _main.ident, _main.depth, _main.arrived = get_ident(), 0, {}

    return release


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork(False), after_in_child=_after_fork(True)
    )
