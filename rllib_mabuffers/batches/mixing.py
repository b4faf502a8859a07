"""The mix-in's rule for sharing a sample between fresh and replayed items."""

import math
from typing import NamedTuple

import numpy as np


class Mix(NamedTuple):
    fresh: int
    replayed: int
    enlarged: bool
    """More was asked for to meet `min_sample_size`, so the sample is cut to exactly that."""


def mix(number: int, waiting: int, ratio: float, for_least: int, rng: np.random.Generator) -> Mix:
    """Share out `number` items, or `for_least` if more, when `waiting` items are fresh."""

    def rounded(value: float) -> int:
        """Up or down at random, so that the mean is `value`."""
        return math.floor(value + rng.random())

    wanted = max(number, for_least)
    quota = rounded(wanted * (1 - ratio))
    fresh = min(quota, waiting)
    if for_least or math.isclose(fresh, wanted * (1 - ratio)):
        return Mix(fresh, wanted - fresh, number < for_least)
    # Keep the ratio when fresh items run short, or the quota was rounded.
    return Mix(fresh, min(wanted - quota, rounded(fresh * ratio / (1 - ratio))), False)
