"""What a path buffer holds: one table of transitions."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from ..core import Backend, ColumnFactory, Data, Dump, Schema, Table, nests, refusals

_GROUP = "transitions"


@dataclass(frozen=True)
class PathSettings:
    """Checked options, under their constructor names."""

    max_replay_buffer_size: int
    observation_dim: int | None
    action_dim: int | None
    env_info_sizes: dict[str, int]
    one_hot: dict[str, int]
    replace: bool
    log_dir: str | None


class PathBackend(Backend):
    """One table of transitions, sampled uniformly.

    `widths` maps each stored column to the number of values in a row, or to None if rows keep the
    shape that they arrive in.
    """

    def __init__(
        self, kind: type, settings: PathSettings, seed: Any, widths: dict[str, int | None]
    ) -> None:
        super().__init__(kind, asdict(settings), seed)
        self.settings, self.widths = settings, widths
        self._table = self._new_table()
        self._distinct = not settings.replace
        self._warn = refusals.Warner()

    def __len__(self) -> int:
        with self.guard.lock:
            return len(self._table)

    def add(self, data: Data, count: int) -> None:
        with self.guard:
            self._table.add_rows(_GROUP, data, count)

    def sample(self, count: int) -> Data:
        with self.guard.lock:
            if self._distinct and (held := len(self._table)):
                if count <= held:
                    return self._table.read_rows(_GROUP, self._table.draw_distinct(self.rng, count))
                self._warn(
                    "replace",
                    f"replace=False cannot give {count:,} distinct rows out of {held:,}. Batches "
                    "are drawn with replacement while they are larger than the steps held.",
                )
            if (sample := self._table.sample_steps(_GROUP, self.rng, count, 0.0)) is None:
                raise ValueError("the buffer is empty: add steps before calling random_batch")
            return sample[0]

    def clear(self) -> None:
        with self.guard:
            self._table = self._new_table()

    def _new_table(self) -> Table:
        capacity = self.settings.max_replay_buffer_size
        return Table(capacity, ColumnFactory(Schema()), str, row_per_step=True)

    def _dump_contents(self) -> Dump:
        return {"table": self._table.dump()}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if dump["class"] != self.class_name:
            raise ValueError(f"it is from {dump['class']}, expected {self.class_name}")
        table, widths = self._new_table(), self.widths
        table.restore(dump["table"])
        if table.held_groups or len(table):
            shapes = nests.row_shape(table.layout()[_GROUP])
            if shapes.keys() != widths.keys():
                raise ValueError(f"it has the columns {list(shapes)}, expected {list(widths)}")
            for key, width in widths.items():
                if width is not None and shapes[key] != [width]:
                    raise ValueError(f"{key!r} has rows of shape {shapes[key]}, expected [{width}]")
        return lambda: setattr(self, "_table", table)
