"""A buffer's rows as a data frame. Importing this module imports pandas."""

from typing import Any

import numpy as np

from ..core import Array, nests, snapshots
from .contents import UNKNOWN, Contents, ModuleRows, merged_order
from .dataset import library
from .flat_names import flattened
from .layout import IDS, Layout, written_ids
from .progress import progress

pandas = library("pandas", "to_pandas")


class Frame(pandas.DataFrame):  # type: ignore[name-defined]
    """A data frame whose `to_parquet` also takes what Arrow has no type for, as `export` does."""

    @property
    def _constructor(self) -> type:
        return Frame

    def __reduce__(self) -> Any:
        """A pickle has a plain frame, which opens without this package."""
        return pandas.DataFrame, (), self.__getstate__()

    def to_parquet(self, *args: Any, **kwargs: Any) -> Any:
        plain = pandas.DataFrame(self)
        if (layout := Layout.from_attrs(self.attrs, allow_pickle=True)) is None:
            layout = Layout.of({}, False)
        ids, json = {}, set()
        for name in [name for name, dtype in self.dtypes.items() if dtype == "object"]:
            cells, is_given = self[name].to_numpy(copy=True), self[name].notna().to_numpy()
            if name in IDS:
                written = written_ids(dict.fromkeys(cells[is_given]))
                ids[name] = {text: own for own, text in written.items()}
                cells[is_given] = [written[own] for own in cells[is_given]]
            elif _needs_json(name, cells[is_given], layout):
                json.add(name)
                cells[is_given] = [snapshots.to_text(own, False) for own in cells[is_given]]
            elif any(isinstance(cell, np.ndarray) for cell in cells):
                _note_shapes(layout, name, self[is_given], cells[is_given])
                cells[is_given] = _flat(cells[is_given])
            plain[name] = cells
        plain.attrs = self.attrs | layout._replace(
            ids=ids, json=frozenset(json), is_flat=True
        ).attrs(False)
        return plain.to_parquet(*args, **kwargs)


def to_frame(contents: Contents) -> Frame:
    """A cell of a column with further axes is an array."""
    frames = []
    with progress("Reading", contents.rows) as bar:
        for block in filter(None, contents.blocks):
            frames.append(pandas.concat(map(_frame_of, block)).iloc[merged_order(block)])
            bar.update(len(frames[-1]))
    if not frames:
        return Frame(columns=["eps_id", "t", "agent_id", "module_id", "priority", "batch_indexes"])
    frame = Frame(pandas.concat(frames, ignore_index=True))
    frame.attrs = Layout.of(contents.layouts, contents.has_rllib_actions).attrs(allow_pickle=True)
    return frame


def _frame_of(rows: ModuleRows) -> Any:
    flat = {name: _cells(values) for name, values in flattened(rows.table).items()}
    frame, modules = pandas.DataFrame(flat), nests.objects([rows.module] * len(rows.places))
    frame.insert(list(flat).index("agent_id") + 1, "module_id", modules)
    return frame


def _cells(values: Array) -> Array:
    if values.dtype == UNKNOWN:
        return np.full(len(values), None)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return values if values.ndim == 1 else nests.objects(list(values))


def _needs_json(name: str, cells: Array, layout: Layout) -> bool:
    if any(form.holds_objects(name) for form in layout.forms.values()):
        return True
    is_text = {np.asarray(cell).dtype.kind == "U" for cell in cells if not isinstance(cell, list)}
    return len(is_text) > 1 or (name in ("infos", "new_infos") and is_text == {False})


def _note_shapes(layout: Layout, name: str, rows: Any, cells: Array) -> None:
    """An edit may have changed a column's shape, or added the column."""
    modules = rows["module_id"] if "module_id" in rows else [None] * len(cells)
    for module, cell in dict(zip(modules, cells, strict=True)).items():
        if isinstance(cell, np.ndarray):
            form = layout.form_of(module)
            if not any(form is own for own in layout.forms.values()):
                layout.forms[repr(module)] = form
            form.arrays[name] = cell.dtype.str, list(cell.shape)


def _flat(cells: Array) -> Array:
    """Each cell with one axis, and all in one dtype that Parquet has."""
    rows = list(map(np.ravel, cells))
    dtype = np.result_type(*{row.dtype for row in rows})
    return nests.objects([row.astype("f" if dtype == "e" else dtype, copy=False) for row in rows])
