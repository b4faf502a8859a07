"""What a front's columns mean. The core knows no column by name, except through a schema."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common import object_codec
from ..common.nests import PRIVATE, Array, Data, assign, join, map_leaves, objects, row_shape
from ..common.refusals import Warner

_ABSENT = PRIVATE + "absent"


@dataclass(frozen=True)
class Schema:
    """The names of the columns that have a role, and what a missing value reads as.

    A front leaves out the roles that it has no column for.
    """

    observation: str = _ABSENT
    next_observation: str = _ABSENT
    action: str = _ABSENT
    reward: str = _ABSENT
    step: str = _ABSENT
    """The row's step number in its episode."""
    infos: str = _ABSENT
    """A dict for each row. It reads as ``{}`` where it is missing."""
    required: frozenset[str] = frozenset()
    """The columns that all new rows must have, once any row has had them."""
    ones: tuple[str, ...] = ()
    """The columns that read as 1 where they are missing. All others read as zeros."""
    infos_follow: bool = False
    """A row has the infos after its step. Otherwise it has those that came with its observation."""
    after_prefixes: tuple[str, ...] = ()
    """With one of these before its name, a column has another's value after the step."""

    @property
    def carried(self) -> list[str]:
        """The columns that also have a value after a run's last step: observation and infos."""
        has_infos = self.infos != _ABSENT and not self.infos_follow
        return [self.observation, self.infos] if has_infos else [self.observation]

    def pairs(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each column with a value after the step, such as `new_mask`, to that before it."""
        return _pairs(self.after_prefixes, tuple(names))

    def observed_pairs(self, names: Iterable[str]) -> dict[str, str]:
        """The `pairs` that have a value after an episode's last step, unlike action and reward."""
        pairs = self.pairs(names).items()
        return {after: name for after, name in pairs if name not in (self.action, self.reward)}

    @property
    def defaults(self) -> str:
        """Says what missing values read as, for a warning."""
        special = [f"as 1 for {' and '.join(map(repr, self.ones))}, "] * bool(self.ones)
        special += [f"as {{}} for {self.infos!r}, "] * (self.infos != _ABSENT)
        return "".join(special) + "and otherwise " * bool(special) + "as zeros"

    def blank(self, name: str, like: Any, count: int) -> Any:
        """`count` rows of the default value of column `name`, shaped and typed as `like`."""

        def fill(leaf: Array) -> Array:
            if name == self.infos and leaf.dtype == object and leaf.ndim == 1:
                return np.fromiter(iter(dict, None), object, count)
            make = np.ones if name in self.ones else np.zeros
            return make((count, *leaf.shape[1:]), leaf.dtype)

        return map_leaves(fill, like)

    def spread(self, data: Data, places: Array, count: int) -> Data:
        """`count` rows: those of `data` at `places`, and blank ones elsewhere."""
        padded = {name: self.blank(name, values, count) for name, values in data.items()}
        assign(padded, places, data)
        return padded

    def concatenate(self, batches: Sequence[tuple[Data, int]]) -> Data:
        """Join (rows, row count) pairs in order of arrival, by the rules that a table applies."""
        for name in self.required - batches[-1][0].keys():
            if any(name in data for data, _ in batches):
                raise ValueError(f"column {name!r} is missing, but earlier rows have it")
        return self.merge(batches)

    def merge(self, batches: Sequence[tuple[Data, int]]) -> Data:
        """Join (rows, row count) pairs, with every column that any of them has."""
        joined, likes = {}, Data()
        for data, _ in reversed(batches):
            likes.update(data)
        for name, like in likes.items():
            columns = [
                data[name] if name in data else self.blank(name, like, n) for data, n in batches
            ]
            if type(like) is np.ndarray:
                with contextlib.suppress(TypeError, ValueError):  # The rest says what differs.
                    joined[name] = np.concatenate(columns, casting="no")
                    continue
            shape = row_shape(like)
            for column in columns:
                if row_shape(column) != shape:
                    raise ValueError(
                        f"column {name!r} has rows of shape {row_shape(column)}, expected {shape}"
                    )
            try:
                joined[name] = map_leaves(lambda *arrays: join(arrays), *columns)
            except ValueError as error:
                raise ValueError(f"column {name!r} {error}") from None
        return joined

    def copyable_infos(self, infos: Iterable[Any], label: str, warn: Warner) -> Array:
        """`infos` without the entries that cannot be copied, which a warning names."""
        dropped: list[Any] = []
        kept = objects([object_codec.without_uncopyable(info, dropped) for info in infos])
        if keys := list(dict.fromkeys(dropped)):
            problem = f"the {self.infos} under {keys} cannot be copied, and are left out"
            warn("uncopyable", f"{label}: {problem}.")
        return kept


@functools.lru_cache(1024)
def _pairs(prefixes: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str]:
    return {prefix + name: name for prefix in prefixes for name in names if prefix + name in names}
