"""The public methods that show and export what a buffer holds."""

from typing import Any, TypeVar

from ..core import Backend, Buffer, snapshots
from .contents import Contents


class ExportingBackend(Backend):
    def contents(self) -> Contents:
        """What is held, as flat rows. The caller holds `guard.lock` while it reads them."""
        raise NotImplementedError


B = TypeVar("B", bound=ExportingBackend)


class Exporting(Buffer[B]):
    """A buffer whose rows can be taken out. Other threads wait while they are read."""

    def to_pandas(self) -> Any:
        """A data frame with one row for each agent's step, oldest first.

        It has `eps_id`, `t`, `agent_id`, `module_id`, `priority`, `batch_indexes` and the stored
        columns. A member of a Dict or Tuple has a dotted name, such as ``obs.action_mask``.
        """
        from .frame import to_frame  # It imports pandas, which is an extra.

        with self._backend.guard.lock:
            return to_frame(self._backend.contents())

    def export(self, path: snapshots.Path, *, allow_pickle: bool = False) -> None:
        """Stream the rows of `to_pandas` into a Parquet file, which `add_dataset` takes.

        A crash leaves the previous file at `path` whole. Objects with no plain encoding need
        `allow_pickle`.
        """
        from . import parquet_writer  # It imports pyarrow, which takes a while.

        with self._backend.guard.lock:
            parquet_writer.write(path, self._backend.contents(), allow_pickle)
