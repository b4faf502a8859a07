"""Stands in for RLlib's metrics logger, whose calls would take a fifth of a small training step."""

import collections
import statistics
import time
from collections.abc import Hashable, Mapping
from typing import Any, Self

from .versions import RAY

_REDUCTIONS: dict[str, Any] = {"mean": statistics.fmean, "min": min, "max": max}
_SUMS = ("sum", "lifetime_sum")
_WINDOWS_LAST = RAY < (2, 53)
"""Whether a window outlasts a report. Later releases average all the reports of an iteration."""


class _Figure:
    """The values that were logged under one key. As a context, it times its block."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options, self._total, self._count = options, 0, 0
        self._reduction, window = options.get("reduce") or "mean", options.get("window")
        self._latest: collections.deque[Any] | None = None
        if self._reduction in ("min", "max") or (window and (window > 1 or _WINDOWS_LAST)):
            self._latest = collections.deque(maxlen=window or 1)  # Only clocks have no window.

    def push(self, value: Any) -> None:
        if self._latest is None:
            self._total, self._count = self._total + value, self._count + 1
        else:
            self._latest.append(value)

    def summary(self) -> list[Any]:
        """The few values that leave a logger with the figure that all of them would have."""
        if self._latest:
            values = list(self._latest)
            is_reduced = len(values) > 1 and not _WINDOWS_LAST
            return [_REDUCTIONS[self._reduction](values)] if is_reduced else values
        if not self._count:
            return []
        return [self._total if self._reduction in _SUMS else self._total / self._count]

    def __enter__(self) -> Self:
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.push(time.perf_counter() - self._start)


class Tally:
    """Sums what is logged in plain numbers, until `flush` hands it to a real logger.

    It takes the calls of RLlib's own code, so the keys and reductions are those of its release.
    """

    def __init__(self) -> None:
        self._figures: dict[Hashable, _Figure] = {}

    def log_value(self, key: Hashable, value: Any, **options: Any) -> None:
        (self._figures.get(key) or self._new(key, options)).push(value)

    def log_dict(self, values: Mapping[Any, Any], *, key: Any = (), **options: Any) -> None:
        prefix = _path(key)
        for name, value in values.items():
            path = prefix + _path(name)
            if isinstance(value, dict):
                self.log_dict(value, key=path, **options)
            else:
                self.log_value(path, value, **options)

    def log_time(self, key: Hashable) -> _Figure:
        """The logger's moving average is given no memory, as it gets one mean for many times."""
        return self._figures.get(key) or self._new(key, {"ema_coeff": 1.0})

    def flush(self, logger: Any) -> None:
        figures, self._figures = self._figures, {}
        for key, figure in figures.items():
            for value in figure.summary():
                plain = value.item() if hasattr(value, "detach") else value
                logger.log_value(key, plain, **figure.options)

    def _new(self, key: Hashable, options: Mapping[str, Any]) -> _Figure:
        figure = self._figures[key] = _Figure(options)
        return figure


def _path(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)
