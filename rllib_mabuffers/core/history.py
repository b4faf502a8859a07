"""Finds the receipt for an update that brings only ids, or nothing, as RLlib's does."""

from collections import deque
from collections.abc import Container, Hashable
from typing import Any

import numpy as np

from .common.dumps import Dump, Stream
from .common.nests import Array
from .selection.prioritization import update_arrays
from .store import ITEMS, Receipt, Updates

REMEMBERED = 64


class History:
    """The receipts of each group's latest sample, and of the `REMEMBERED` latest joint samples."""

    def __init__(self) -> None:
        self.latest: dict[Hashable, Receipt] = {}
        self.joint: deque[tuple[Receipt, Array | None]] = deque(maxlen=REMEMBERED)
        """Each receipt with the very array of ids that the user was given."""

    def note_latest(self, receipts: dict[Hashable, Receipt], held: Container[Hashable]) -> None:
        """Remember `receipts`, and forget those of the groups that are no longer `held`."""
        self.latest = {
            key: receipt for key, receipt in self.latest.items() if key in held
        } | receipts

    def note_joint(self, receipt: Receipt, given_ids: Array) -> None:
        """Plain transitions need no receipt, unless their ids could be taken for other samples'."""
        if self.joint or receipt.step_ids is not None or receipt.alive is not None:
            self.joint.append((receipt, given_ids))

    def joint_update(self, given_ids: Any, errors: Any) -> Updates:
        """The update for errors on some or all entries of a joint sample."""
        ids, errors = update_arrays((given_ids, errors))
        if ids.ndim > 1:
            rows = ids.reshape(len(ids), ids[:1].size)
            is_repeated = ids.shape == errors.shape and (rows == rows[:, :1]).all()
            ids, errors = (rows[:, :1], errors) if is_repeated else (ids, errors.ravel())
        ids = ids.ravel()
        width = errors.shape[1] if errors.ndim > 1 and errors.size > len(ids) else None
        receipt = self._find(given_ids, ids, width) if self.joint and len(ids) else Receipt(ids)
        if receipt is None and width is not None:
            raise ValueError(
                f"errors of shape {errors.shape} fit none of the latest {REMEMBERED} samples with "
                "these batch_indexes; give one error for each index, or one for each step"
            )
        return {ITEMS: (receipt or Receipt(ids)).update(errors)}

    def dump(self) -> list[Dump]:
        receipts = [*self.latest.items(), *((ITEMS, receipt) for receipt, _ in self.joint)]
        return [{"key": key, **dumped(receipt)} for key, receipt in receipts]

    @classmethod
    def restored(cls, dump: list[Dump]) -> "History":
        history = cls()
        for node in dump:
            ids = node["ids"].expect(np.int64, len(node["ids"])).read()
            steps, alive = (node[name] and node[name].read() for name in ("step_ids", "alive"))
            if node["key"] == ITEMS:
                history.joint.append((Receipt(ids, steps, alive, int(node["width"])), None))
            else:
                history.latest[node["key"]] = Receipt(ids, steps, alive, int(node["width"]))
        return history

    def _find(self, given_ids: Any, ids: Array, width: int | None) -> Receipt | None:
        """The best match among the joint samples that errors with this second axis could be for."""
        fitting, content, whole = [], ids.tobytes(), getattr(given_ids, "base", None)
        for receipt, handed_out in reversed(self.joint):
            if width is None or receipt.width in (0, width):
                if handed_out is not None and (handed_out is given_ids or handed_out is whole):
                    fitting = [receipt]
                    break
                fitting.append(receipt)
        if equal := [receipt for receipt in fitting if receipt.ids.tobytes() == content]:
            # Taking a transition for a sequence sets more steps, but the reverse counts padding.
            return max(equal, key=lambda receipt: receipt.step_ids is not None)
        found = (match(receipt, ids) for receipt in fitting for match in (_slice_of, _subset_of))
        return next(filter(None, found), None)


def dumped(receipt: Receipt) -> Dump:
    fields = receipt._asdict().items()
    return {name: Stream.of(v) if isinstance(v, np.ndarray) else v for name, v in fields}


def _slice_of(receipt: Receipt, ids: Array) -> Receipt | None:
    """The consecutive entries that have these ids, if there is just one such place."""
    places = [slice(start, start + len(ids)) for start in np.flatnonzero(receipt.ids == ids[0])]
    places = [place for place in places if np.array_equal(receipt.ids[place], ids)]
    return receipt.take(places[0]) if len(places) == 1 else None


def _subset_of(receipt: Receipt, ids: Array) -> Receipt | None:
    """The entries with these ids. Of an id that was drawn twice, errors must count in both."""
    order = receipt.ids.argsort(kind="stable")
    low, high = (receipt.ids.searchsorted(ids, side, order) for side in ("left", "right"))
    if (low == high).any():
        return None
    found = receipt.take(order[low])
    for n in range(1, (high - low).max()):
        twin = receipt.take(order[np.minimum(low + n, high - 1)])
        if found.step_ids is not None and twin.step_ids is not None:
            np.copyto(found.step_ids, twin.step_ids, where=twin.step_ids < 0)
        if found.alive is not None:
            np.logical_and(found.alive, twin.alive, out=found.alive)  # type: ignore[arg-type]
    return found
