"""What a batch buffer holds, as flat rows."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..core import Array, Data, Table, nests
from ..datasets.contents import UNKNOWN, Contents, ModuleRows, has_unit_actions, rows_per_block


def contents_of(tables: Iterable[Table]) -> Contents:
    """Table by table, and within each in order of arrival."""
    held, none = [table for table in tables if len(table)], np.empty(0, np.int64)
    layouts = {
        key: _flat(data, none, none.astype(float))
        for table in held
        for key, data in table.layout().items()
    }
    rows = {table: sum(len(table.positions(key)) for key in table.held_groups) for table in held}

    def blocks() -> Iterator[list[ModuleRows]]:
        for table in held:
            for sample in table.scan(1 + rows[table] // rows_per_block(layouts) // len(layouts)):
                block = []
                for key, part in sample.parts.items():
                    ids, priorities = (sample.for_rows(key, values) for values in sample[:2])
                    if len(ids):
                        block.append(ModuleRows(key, _flat(part.data, ids, priorities), ids))
                yield block

    return Contents(layouts, None, sum(rows.values()), blocks(), all(map(has_unit_actions, held)))


def _flat(data: Data, ids: Array, priorities: Array) -> Data:
    """A batch need not say whose step each row is. Those columns are then empty."""
    unknown = dict.fromkeys(["eps_id", "t", "agent_id"], np.zeros(len(ids), UNKNOWN))
    own = {"priority": priorities, "batch_indexes": ids}
    return unknown | own | {n: v for n, v in data.items() if n[:1] != nests.PRIVATE} | own
