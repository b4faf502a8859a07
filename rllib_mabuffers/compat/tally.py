"""Stands in for RLlib's metrics logger, whose calls would take a fifth of a small training step."""

import collections
import operator
import time
from collections.abc import Hashable, Mapping
from typing import Any, Self

from .versions import RAY

_COMBINED: dict[str, Any] = {"min": min, "max": max}
_WINDOWS_LAST = RAY < (2, 53)
"""Whether a window outlasts a report. Later releases reduce all the reports of an iteration."""


class _Figure:
    """The values that were logged under one key. As a context, it times its block."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options, self._reduction = options, options.get("reduce") or "mean"
        self._combine, self._count = _COMBINED.get(self._reduction, operator.add), 0
        window = options.get("window") if _WINDOWS_LAST else None
        self._latest = collections.deque[Any](maxlen=window) if window else None

    def push(self, value: Any) -> None:
        if self._latest is not None:
            self._latest.append(value)
        else:
            self._value: Any = self._combine(self._value, value) if self._count else value
            self._count += 1

    def summary(self) -> list[Any]:
        """The few values that give the results the figure that all of them would."""
        if not self._count:
            return list(self._latest or ())
        return [self._value / self._count if self._reduction == "mean" else self._value]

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
                logger.log_value(key, value, **figure.options)

    def _new(self, key: Hashable, options: Mapping[str, Any]) -> _Figure:
        figure = self._figures[key] = _Figure(options)
        return figure


def _path(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)
