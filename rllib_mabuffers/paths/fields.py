"""How each of a step's values is checked, and brought to the form that batches have."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core import Array, nests


class Field(NamedTuple):
    """One key of a batch, and how the values given for it are checked and converted."""

    name: str
    width: int | None
    """How many values a step has, which are stored flat. With None, a step keeps its shape."""
    kind: Literal["as given", "float", "flag", "one-hot"] = "as given"
    first: int = 0
    """The value that a one-hot field's first place stands for."""

    def column(self, raw: Any) -> Array:
        """Convert `raw`, which has an entry for each step, to rows that may share its memory."""
        _, width, kind, _ = self
        values = raw if type(raw) is np.ndarray else self._as_array(raw)
        if values.dtype.kind not in "biuf":
            raise self._refusal(f"has dtype {values.dtype}, expected numbers")
        if width is None:
            return values[:, None] if values.ndim == 1 else values
        if values.shape[1:] != (width,) or kind == "one-hot":
            values = self._flat(values, width)
        if kind == "flag":
            flags = values.astype(bool, copy=False)
            if flags is not values and np.count_nonzero(flags != values):
                raise self._refusal(f"has the value {values[flags != values][0]}, expected 0 or 1")
            return flags.view(np.uint8)
        return values.astype(np.float64) if kind == "float" and values.dtype.kind != "f" else values

    def step(self, raw: Any) -> Array:
        """One step's value as a column of one row."""
        return self.column((raw if type(raw) is np.ndarray else self._as_array(raw))[None])

    def _as_array(self, raw: Any) -> Array:
        try:
            return nests.as_array(raw)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refusal(f"must be numbers, of one shape in each step ({error})") from None

    def _flat(self, values: Array, width: int) -> Array:
        found = math.prod(values.shape[1:])
        if self.kind == "one-hot" and found == 1:
            return self._encoded(values.reshape(-1, 1), width)
        if found != width:
            raise self._refusal(f"has {found} values a step, expected {width}")
        values = values.reshape(-1, width)
        return values.astype(np.float32, copy=False) if self.kind == "one-hot" else values

    def _encoded(self, values: Array, width: int) -> Array:
        hot: Array = values == np.arange(self.first, self.first + width)
        if np.count_nonzero(hot) != len(values):
            raise self._refusal(
                f"has the value {values[~hot.any(1)][0, 0]}, expected a whole number from "
                f"{self.first} to {self.first + width - 1}"
            )
        return hot.astype(np.float32)

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.name!r} {problem}")
