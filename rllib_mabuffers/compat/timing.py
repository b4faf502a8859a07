"""Stands in for RLlib's timers, each of which would cost a twentieth of a small call."""

from collections import deque
from time import perf_counter
from typing import Self


class Durations(deque[float]):
    """The latest few durations in seconds, with the `mean` that RLlib's `stats` reads.

    Subclasses of RLlib's buffers use it as a context, which times its block.
    """

    def __init__(self) -> None:
        super().__init__(maxlen=10)
        self._starts: list[float] = []

    @property
    def mean(self) -> float:
        return sum(self) / len(self) if self else 0.0

    def __enter__(self) -> Self:
        self._starts.append(perf_counter())
        return self

    def __exit__(self, *_: object) -> None:
        self.append(perf_counter() - self._starts.pop())
