"""Turns a source's batch into tables: plain arrays under our names, module by module."""

import re
from collections.abc import Container, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core import Array, Data, nests, snapshots
from . import flat_names
from .dataset import Batch
from .layout import IDS as WRITTEN_IDS
from .layout import Form, Layout
from .lookalikes import is_a_buffers_own
from .naming import CARRIED, IDS, OURS, STARTS, TIMES, Naming
from .values import by_member, codes_of, missing_values, stacked, with_nones

_NUMBERS = re.compile(r"^\w*[\[({].*\d.*[\])}]$|^-?\d+\.\d[-+\d.eE ,;]*$", re.DOTALL)
"""Text that spells numbers, as an array does once it has been through CSV."""
_INFOS = ("infos", "new_infos")
_OF_SPACES = ("obs", "new_obs", "actions", "state", "new_state")


class Tables:
    """Reads batches. With `only`, it gives just those of our columns."""

    def __init__(
        self, naming: Naming, allow_pickle: bool, only: Container[str] | None = None
    ) -> None:
        self._naming, self._allow_pickle, self._only = naming, allow_pickle, only
        self._is_ours = naming.wanted(OURS - {STARTS, "env_id"})
        self._is_id = naming.wanted(IDS)
        self._is_nullable = naming.wanted(WRITTEN_IDS)

    def __call__(self, batch: Batch) -> Iterator[tuple[Hashable, Data, Array]]:
        """Each module's id, its table, and which rows of the batch those are.

        Without modules the batch is split by agent, since agents' columns may differ too.
        """
        found = (self._naming.find(batch.columns, name) for name in ("module_id", "agent_id"))
        if (owners := next((own for own in found if own is not None), None)) is None:
            yield None, self._table(batch, batch.columns, None), np.arange(batch.rows)
            return
        numbers: dict[Hashable, int] = {}
        codes = codes_of("module_id", owners, numbers)
        for owner, code in numbers.items():
            rows = np.flatnonzero(codes == code)
            columns = nests.select(batch.columns, rows) if len(numbers) > 1 else batch.columns
            module = batch.layout.id_of("module_id", owner) if batch.layout else owner
            yield module, self._table(batch, columns, module), rows

    def _table(self, batch: Batch, columns: Data, module: Hashable) -> Data:
        form = batch.layout.form_of(module) if batch.layout else Form({}, {})
        flat = {name: self._column(name, own, batch, form) for name, own in columns.items()}
        flat = {name: values for name, values in flat.items() if values is not None}
        table = self._naming.applied(form.nested(flat), self._only)
        if batch.following and self._only is None:
            after = {n: self._column(n, own, batch, form) for n, own in batch.following.items()}
            after = flat_names.nested(after)
            for name in table.keys() & CARRIED:
                if self._naming.find(after, name) is not None:
                    values = self._naming.applied(after, [name])[name]
                    table.setdefault(f"new_{name}", values)
        for name in table.keys() & _OF_SPACES:
            if batch.layout is None:
                table[name] = _of_space(name, table[name], is_a_buffers_own(table))
            elif name in self._naming.given and type(table[name]) is np.ndarray:  # It was renamed.
                table[name] = form.restored(name, table[name], batch.layout.is_flat)
        return table | {name: _infos(name, table[name]) for name in table.keys() & _INFOS}

    def _column(self, name: str, values: Any, batch: Batch, form: Form) -> Any:
        """Plain arrays, or None if this module has no such column."""
        if (
            name in _INFOS
            and type(values) is dict
            and any(map(np.ma.is_masked, nests.leaves(values)))
        ):
            return nests.objects(list(map(_without_masked, nests.unbatched(values))))
        if isinstance(values, dict | tuple):
            pairs = values.items() if isinstance(values, dict) else enumerate(values)
            members = {k: self._column(f"{name}.{k}", own, batch, form) for k, own in pairs}
            kept = {key: own for key, own in members.items() if own is not None}
            if values and not kept:
                return None
            return kept if isinstance(values, dict) else tuple(kept.values())
        if isinstance(values, np.ma.MaskedArray):
            values = self._unmasked(name, values, form)
        return None if values is None else self._converted(name, values, batch.layout, form)

    def _converted(self, name: str, values: Array, layout: Layout | None, form: Form) -> Array:
        if layout is not None and name in layout.ids:
            return nests.objects([layout.id_of(name, own) for own in values.tolist()])
        if self._is_id(name):
            return values
        if values.dtype == object and values.ndim == 1:
            is_json = name in _INFOS or (layout is not None and name in layout.json)
            if is_json and isinstance(values[0], str):
                values = nests.objects([snapshots.from_text(t, self._allow_pickle) for t in values])
            elif not (form.holds_objects(name) or (layout and not layout.forms)):
                values = stacked(values)
        return (
            values
            if name in TIMES
            else form.restored(name, values, bool(layout and layout.is_flat))
        )

    def _unmasked(self, name: str, values: Any, form: Form) -> Array | None:
        """pandas does not tell NaN from a missing value. It is NaN where that can do no harm."""
        missing = np.ma.getmaskarray(values)
        if not missing.any():
            return np.asarray(values)
        stored = np.dtype(form.arrays.get(name, ["V"])[0]).kind
        is_further = not (self._is_ours(name) or (form.arrays and missing.all()))
        if values.dtype.kind == "f" and (stored == "f" or is_further):
            return np.asarray(values.filled(np.nan))
        if missing.all() and stored != "O":
            return None
        if stored == "O" or self._is_nullable(name):
            return with_nones(values)
        raise missing_values(name)


def _without_masked(info: Any) -> Any:
    """In Parquet each info has the keys of all, and is masked where it had none."""
    if not isinstance(info, dict):
        return info
    return {key: _without_masked(own) for key, own in info.items() if own is not np.ma.masked}


def _of_space(name: str, given: Any, is_own: bool) -> Any:
    values = nests.map_leaves(by_member, given)
    for leaf in nests.leaves(values):
        if leaf.dtype == object:
            raise ValueError(f"column {name!r} has rows of unequal length, or that are no numbers")
        if leaf.dtype.kind == "U" and not is_own and _NUMBERS.search(text := str(leaf.flat[0])):
            raise ValueError(f"column {name!r} has text such as {text!r}; parse it into numbers")
    return values


def _infos(name: str, given: Any) -> Array:
    values = nests.objects(nests.unbatched(given)) if isinstance(given, dict) else given
    if type(values) is not np.ndarray or not all(isinstance(row, Mapping) for row in values.flat):
        raise ValueError(f"column {name!r} must have a dict for each row")
    return values
