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
    kind: Literal["as given", "array or dict", "float", "flag", "one-hot"] = "as given"
    first: int = 0
    """The value that a one-hot field's first place stands for."""

    def column(self, raw: Any) -> Any:
        """Convert `raw`, which has an entry for each step, to rows that may share its memory."""
        _, width, kind, _ = self
        values = raw if type(raw) is np.ndarray else self._as_array(raw)
        if values.dtype.kind not in "biuf":
            if values.size and isinstance(values.flat[0], dict) and values.shape[1:] in ((), (1,)):
                return self._dicts(values)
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

    def step(self, raw: Any) -> Any:
        """One step's value as a column of one row."""
        return self.column((raw if type(raw) is np.ndarray else self._as_array(raw))[None])

    def _as_array(self, raw: Any) -> Array:
        try:
            return nests.as_array(raw)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refusal(f"must be numbers, of one shape in each step ({error})") from None

    def _dicts(self, values: Array) -> Any:
        """A dict of columns, from an object array of each step's dict or of one dict of columns."""
        if self.kind != "array or dict":
            expected = "numbers" if self.width is None else f"{self.width} values a step"
            raise self._refusal(f"holds dicts, expected {expected}")
        if values.ndim:
            return self._stacked(values.ravel().tolist())
        return nests.map_leaves(self._member, self._not_empty(values.item()))

    def _stacked(self, steps: list[Any]) -> Any:
        """The column, or nest of columns, that has one of `steps` in each row."""
        first = steps[0]
        if isinstance(first, dict):
            if all(isinstance(step, dict) and step.keys() == first.keys() for step in steps):
                keys = self._not_empty(first)
                return {key: self._stacked([step[key] for step in steps]) for key in keys}
        elif isinstance(first, tuple):
            if all(isinstance(step, tuple) and len(step) == len(first) for step in steps):
                return tuple(self._stacked(list(member)) for member in zip(*steps, strict=True))
        else:
            return self._member(steps)
        raise self._refusal("must have the same members in each step")

    def _not_empty(self, members: dict[Any, Any]) -> dict[Any, Any]:
        if not members:
            raise self._refusal("has a dict without members")
        return members

    def _member(self, raw: Any) -> Array:
        try:
            values: Array = nests.as_values(raw)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refusal(f"has a member that is no array ({error})") from None
        if type(values) is not np.ndarray or not values.ndim or values.dtype.kind not in "biufUS":
            raise self._refusal("must have numbers or text in each member, of one shape each step")
        return values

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
