"""Our columns' names, and the `columns` argument that says which of a source's they are."""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from ..core import Data, nests
from . import flat_names
from .dataset import Wanted

STARTS, LAST = "episode_starts", "episode_terminals"
"""They mark each episode's first or last row, where a source does that apart from the end flags."""
FOLLOWS_RESET = "follows_reset"
"""Marks the rows of a team's first env step, which `t` cannot tell from those of late joiners."""

SPELLINGS = {
    "obs": ("observations",),
    "new_obs": ("next_observations", "next_obs"),
    "terminateds": ("terminals", "terminations", "terminated"),
    "truncateds": ("timeouts", "truncations", "truncated"),
    "dones": ("done",),
}
REQUIRED = ("obs", "actions", "rewards")
FLAGS = ("terminateds", "truncateds", "dones", LAST)
IDS = ("eps_id", "module_id", "agent_id", "agent_index")
TIMES = ("t", "env_step")
CARRIED = ("obs", "state", "infos")
"""The columns that also have a value after a step, in ``new_obs`` and so on."""
NOT_STORED = {
    *IDS, *TIMES, *FLAGS, *(f"new_{name}" for name in CARRIED), FOLLOWS_RESET,
    "priority", "batch_indexes", "weights", "is_demonstration",
}  # fmt: skip
OURS = {*NOT_STORED, *CARRIED, "actions", "rewards", "env_id", STARTS}
_MEANINGS = {other: name for name, others in SPELLINGS.items() for other in others}
RESERVED = {*NOT_STORED, *_MEANINGS, *REQUIRED}
"""The names that would not come back from an export as further columns."""


class Naming:
    """Gives a source's columns our names.

    Args:
        columns: For each of our names, or for a further column's: the source's name for it, a list
            of those to stack, a dict of either, or None if the source has no such column.
    """

    def __init__(self, columns: Any) -> None:
        if not isinstance(columns := {} if columns is None else columns, Mapping):
            raise ValueError(f"columns must be a dict from our names to the source's: {columns!r}")
        self.given: dict[str, Any] = {}
        for name, spec in columns.items():
            if not isinstance(name, str) or _MEANINGS.get(name, name) in self.given:
                raise ValueError(f"columns must name each column once, as text; got {name!r}")
            self.given[_MEANINGS.get(name, name)] = None if spec is None else _checked(name, spec)
        self._wanted: dict[frozenset[str], Wanted] = {}
        self.mentioned = [name for spec in self.given.values() for name in names_in(spec)]
        """The source's names that `columns` uses."""

    def names_of(self, ours: str) -> list[str]:
        """The names that a source may have for one of our columns, or for its parts."""
        if ours in self.given:
            return names_in(self.given[ours])
        return [name for name in (ours, *SPELLINGS.get(ours, ())) if name not in self.mentioned]

    def wanted(self, ours: Iterable[str]) -> Wanted:
        """Picks the source's columns that have a part in these columns of ours."""
        if (key := frozenset(ours)) not in self._wanted:
            names = [name for each in key for name in self.names_of(each)]
            self._wanted[key] = functools.cache(
                lambda own: any(_is_in(own, name) or _is_in(name, own) for name in names)
            )
        return self._wanted[key]

    def find(self, table: Data, ours: str) -> Any:
        """One of our columns, or its first part, among a source's. None if it is not there."""
        found = filter(None, (flat_names.find(table, name) for name in self.names_of(ours)))
        return next((flat_names.at(table, keys) for keys in found), None)

    def applied(self, table: Data, only: Container[str] | None = None) -> Data:
        """`table` under our names, or `only` some of those. Further columns keep their own."""
        named = Data()
        for ours, spec in self.given.items():
            if spec is not None and (only is None or ours in only):
                named[ours] = _gathered(table, ours, spec)
        for name in (*self.mentioned, *self.given):
            keys = flat_names.find(table, name)
            if keys and (len(keys) == 1 or _MEANINGS.get(keys[0], keys[0]) not in OURS):
                table = flat_names.without(table, keys)
        for name, values in table.items():
            ours = _MEANINGS.get(name, name)
            if ours in self.given or (only is not None and ours not in only):
                continue
            if ours in named:
                found = [own for own in table if _MEANINGS.get(own, own) == ours]
                raise ValueError(
                    f"the columns {found} mean the same. Choose with {self.suggest({ours: name})}"
                )
            named[ours] = values
        return named

    def suggest(self, further: Mapping[str, Any]) -> str:
        """The argument that says `further` too, for a message."""
        return f"columns={self.given | dict(further)}"


def names_in(spec: Any) -> list[str]:
    """The source's names in one entry of `columns`."""
    if isinstance(spec, dict):
        return [name for member in spec.values() for name in names_in(member)]
    return [spec] if isinstance(spec, str) else list(spec or ())


def _checked(ours: str, spec: Any) -> Any:
    if isinstance(spec, Mapping) and spec:
        return {key: _checked(ours, member) for key, member in spec.items()}
    names = [spec] if isinstance(spec, str) or not isinstance(spec, Iterable) else list(spec)
    if not names or not all(type(name) is int or isinstance(name, str) for name in names):
        raise ValueError(
            f"columns[{ours!r}] must be a column's name, a list or a dict of them, or None; "
            f"got {spec!r}"
        )
    return str(spec) if isinstance(spec, str | int) else list(map(str, names))


def _is_in(name: Any, parent: Any) -> bool:
    return f"{name}.".replace("/", ".").startswith(f"{parent}.".replace("/", "."))


def _gathered(table: Data, ours: str, spec: Any) -> Any:
    if isinstance(spec, dict):
        return {key: _gathered(table, ours, member) for key, member in spec.items()}
    if isinstance(spec, list):
        return _side_by_side(ours, {name: _gathered(table, ours, name) for name in spec})
    parent, _, key = spec.partition(".")
    if ours in FLAGS and _is_dicts(table.get(parent)) and key:
        return np.array([bool(info.get(key)) for info in table[parent]])
    if not (keys := flat_names.find(table, spec)):
        raise ValueError(
            f"columns[{ours!r}] is {spec!r}, but the source has no such column, or no values in "
            f"it. It has {list(flat_names.flattened(table))}, and columns maps our names to those"
        )
    return flat_names.at(table, keys)


def _is_dicts(values: Any) -> bool:
    """Such as infos, which may have a flag only where it is set."""
    return type(values) is np.ndarray and all(isinstance(row, Mapping) for row in values.flat)


def _side_by_side(ours: str, parts: Data) -> Any:
    """Numbers and vectors join into one vector. Larger arrays of one shape get a new first axis."""
    arrays = list(parts.values())
    if all(isinstance(own, np.ndarray) and own.dtype.kind in "biuf" for own in arrays):
        if all(own.ndim <= 2 for own in arrays):
            return np.column_stack(arrays)
        if len({own.shape for own in arrays}) == 1:
            return np.stack(arrays, 1)
    raise ValueError(
        f"columns[{ours!r}] stacks columns that are not all numbers, or whose shapes do not fit: "
        f"{nests.row_shape(parts)}. Give a dict to keep them apart"
    )
