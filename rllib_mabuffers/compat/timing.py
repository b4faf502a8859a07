"""Stands in for RLlib's timers, each of which would cost a twentieth of a small call."""

from collections import deque


class Durations(deque[float]):
    """The latest few durations in seconds, with the `mean` that RLlib's `stats` reads."""

    def __init__(self) -> None:
        super().__init__(maxlen=10)

    @property
    def mean(self) -> float:
        return sum(self) / len(self) if self else 0.0
