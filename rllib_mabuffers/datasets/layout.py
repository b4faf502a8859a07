"""What a flat table cannot say of a buffer's rows: each module's nests, dtypes and shapes.

It travels as text among a data frame's `attrs`, which pandas keeps through edits and in Parquet.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core import Array, Data, casting, nests, snapshots
from .flat_names import flattened, names_in, nested

IDS = ("agent_id", "module_id")
IN_PARQUET = b"PANDAS_ATTRS"
"""The key of the `attrs` in a Parquet file's metadata."""
_KEY = "rllib_mabuffers"


class Form(NamedTuple):
    """One module's columns."""

    names: Data
    """Their nests, with each array's flat name in its place."""
    arrays: dict[str, tuple[str, list[int]]]
    """The dtype and the shape of a row, by flat name."""

    @classmethod
    def of(cls, table: Data) -> "Form":
        flat = flattened(table).items()
        return cls(names_in(table), {name: (a.dtype.str, list(a.shape[1:])) for name, a in flat})

    def holds_objects(self, name: str) -> bool:
        return name in self.arrays and np.dtype(self.arrays[name][0]).hasobject

    def restored(self, name: str, values: Array, is_flat: bool) -> Array:
        """A column in its dtype and shape, unless an edit has made that impossible."""
        if name not in self.arrays:
            return values
        dtype, shape = np.dtype(self.arrays[name][0]).newbyteorder("="), self.arrays[name][1]
        if values.dtype == object and (shape or not dtype.hasobject):
            values = np.array(values.tolist(), dtype.kind if dtype.kind in "US" else dtype)
        if is_flat and values.ndim <= 2 and values.size == len(values) * math.prod(shape):
            values = values.reshape(len(values), *shape)
        are_numbers = {values.dtype.kind, dtype.kind} <= set("biuf")
        if are_numbers and values.dtype != dtype and casting.fits(values, dtype):
            return values.astype(dtype)
        return values

    def nested(self, flat: Data) -> Data:
        """`flat` with its nests put together again. Any other dotted names become dicts."""
        flat = dict(flat)
        whole = {n: own for n, own in self.names.items() if set(nests.leaves(own)) <= flat.keys()}
        table: Data = nests.map_leaves(flat.pop, whole)
        return nested(table | flat, kept=whole)


class Layout(NamedTuple):
    """An empty one says only that the rows are a buffer's own, and need no conversion."""

    forms: dict[str, Form] = {}  # noqa: RUF012
    """By the `repr` of the module's id."""
    ids: dict[str, dict[Any, Hashable]] = {}  # noqa: RUF012
    """For each of `IDS`, the id that each written value stands for."""
    json: frozenset[str] = frozenset()
    """The columns that have JSON text for their values."""
    has_rllib_actions: bool = False
    is_flat: bool = False
    """Whether each array is written as a flat list, as in a file."""

    @classmethod
    def of(cls, tables: Mapping[Hashable, Data], has_rllib_actions: bool) -> "Layout":
        forms = {repr(module): Form.of(table) for module, table in tables.items()}
        return cls(forms, has_rllib_actions=has_rllib_actions)

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any], allow_pickle: bool) -> "Layout | None":
        if _KEY not in attrs:
            return None
        about = snapshots.from_text(attrs[_KEY], allow_pickle)
        ids = {name: dict(pairs) for name, pairs in about["ids"].items()}
        modules = about.get("reprs") or map(repr, ids.get("module_id", {}).values())
        forms = dict(zip(modules, (Form(**form) for form in about["modules"]), strict=True))
        return cls(
            forms, ids, frozenset(about["json"]), about["rllib_actions"], about.get("flat", True)
        )

    def attrs(self, allow_pickle: bool) -> dict[str, str]:
        about = {
            "modules": [
                {"names": names, "arrays": {name: list(own) for name, own in arrays.items()}}
                for names, arrays in self.forms.values()
            ],
            "reprs": list(self.forms),
            "ids": {name: list(map(list, own.items())) for name, own in self.ids.items()},
            "json": sorted(self.json),
            "rllib_actions": self.has_rllib_actions,
            "flat": self.is_flat,
        }
        return {_KEY: snapshots.to_text(about, allow_pickle)}

    def id_of(self, name: str, written: Any) -> Any:
        """A directory's name does not tell a number from text, so that is tried too."""
        ids = self.ids.get(name, {})
        return ids[written] if written in ids else ids.get(str(written), written)

    def form_of(self, module: Hashable) -> Form:
        """A single form fits whatever the module has been renamed to."""
        only = next(iter(self.forms.values())) if len(self.forms) == 1 else Form({}, {})
        return self.forms.get(repr(module), only)


def written_ids(ids: Iterable[Hashable]) -> dict[Hashable, Any]:
    """How ids are written: as they are if all are text or all integers, and otherwise as text."""
    ids = list(ids)
    kinds = {type(own) for own in ids if own is not None}
    return {
        own: own if kinds <= {str} or kinds == {int} or own is None else repr(own) for own in ids
    }
