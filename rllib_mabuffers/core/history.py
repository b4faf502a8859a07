"""Finds the receipt for an update that brings only ids, or nothing, as RLlib's does."""

from collections import deque
from collections.abc import Container, Hashable
from typing import Any

import numpy as np

from .common.dumps import Dump, Stream
from .common.nests import Array
from .selection.prioritization import flattened, update_arrays
from .store import BURN_IN, ITEMS, PADDING, Receipt, Updates

REMEMBERED = 64


class History:
    """The receipts of recent samples, by group, or under `ITEMS` for joint samples.

    An id alone does not say what was read around it. So where a key has sequences or teams, its
    `REMEMBERED` latest receipts are kept. Otherwise the latest one is enough.
    """

    def __init__(self) -> None:
        self._recent: dict[Hashable, deque[tuple[Receipt, Array | None]]] = {}
        """Each receipt with the very array of ids that the user was given, if that is known."""

    def latest(self, key: Hashable) -> Receipt | None:
        return self._recent[key][-1][0] if key in self._recent else None

    def sampled_groups(self) -> list[Hashable]:
        return [key for key in self._recent if key != ITEMS]

    def needs_receipts(self, key: Hashable = ITEMS) -> bool:
        """Whether ids under `key` may be those of sequences or teams."""
        return key in self._recent and any(
            receipt.width or receipt.alive is not None for receipt, _ in reversed(self._recent[key])
        )

    def note(self, receipt: Receipt, key: Hashable = ITEMS, given_ids: Array | None = None) -> None:
        if self.needs_receipts(key):
            self._recent[key].append((receipt, given_ids))
        else:
            self._recent[key] = deque([(receipt, given_ids)], REMEMBERED)

    def keep_groups(self, held: Container[Hashable]) -> None:
        for key in self.sampled_groups():
            if key not in held:
                del self._recent[key]

    def joint_update(self, given_ids: Any, errors: Any) -> Updates:
        """The update for errors on some or all entries of a joint sample."""
        ids, errors = update_arrays((given_ids, errors))
        if ids.ndim > 1:
            rows = ids.reshape(len(ids), ids[:1].size)
            is_repeated = ids.shape == errors.shape and (rows == rows[:, :1]).all()
            ids, errors = (rows[:, :1], errors) if is_repeated else (ids, errors.ravel())
        ids = ids.ravel()
        width = errors.shape[1] if errors.ndim > 1 and errors.size > len(ids) else None
        receipt: Receipt | None = Receipt(ids)
        if len(ids) and self.needs_receipts():
            receipt = self._find(ITEMS, given_ids, ids, width)
        if receipt is None and width is not None:
            raise ValueError(
                f"errors of shape {errors.shape} fit none of the latest {REMEMBERED} samples with "
                "these batch_indexes; give one error for each index, or one for each step"
            )
        return {ITEMS: (receipt or Receipt(ids)).update(errors)}

    def group_update(self, key: Hashable, update: Any) -> tuple[Array, Array]:
        """The update for a group's (ids, errors). A sequence has its id at each step with a loss.

        It has -1 at the others. Errors on a sequence that is not remembered set its drawn item.
        """
        ids, errors = update_arrays(update)
        if ids.size and self.needs_receipts(key):
            width = next((r.width for r, _ in reversed(self._recent[key]) if r.width), 1)
            width = ids.shape[1] if ids.ndim == 2 else width if ids.size % width == 0 else 1
            grid = ids.reshape(-1, width)
            drawn = grid.max(axis=1)
            if width == 1 or not ((grid == drawn[:, None]) | (grid == PADDING)).all():
                drawn, width = ids.ravel(), 0
            receipt = self._find(key, None, drawn, width or None)
            if receipt and receipt.width and (width or errors.size == len(drawn)):
                return receipt.update(errors if width else errors.ravel())
        ids, errors = flattened(ids, errors)
        is_padded = len(ids) and ids.item(ids.argmin()) < 0
        return (ids[ids != PADDING], errors[ids != PADDING]) if is_padded else (ids, errors)

    def dump(self) -> list[Dump]:
        recent = self._recent.items()
        return [{"key": key, **dumped(receipt)} for key, noted in recent for receipt, _ in noted]

    @classmethod
    def restored(cls, dump: list[Dump]) -> "History":
        history = cls()
        for node in dump:
            ids = node["ids"].expect(np.int64, len(node["ids"])).read()
            steps, alive = (node[name] and node[name].read() for name in ("step_ids", "alive"))
            if steps is not None and len(steps) != len(ids):
                raise ValueError("a remembered sample is malformed")
            recent = history._recent.setdefault(node["key"], deque(maxlen=REMEMBERED))
            recent.append((Receipt(ids, steps, alive, int(node["width"])), None))
        return history

    def _find(self, key: Hashable, given_ids: Any, ids: Array, width: int | None) -> Receipt | None:
        """The receipt for `ids`. `width` is the errors' second axis, if they have one.

        It takes the best evidence that there is: the very array that was handed out, or a view of
        it; a sample with the same ids; a slice of one; samples that have them all; any samples.
        """
        fitting, viewed = [], getattr(given_ids, "base", None)
        for receipt, handed_out in reversed(self._recent[key]):
            if width is None or receipt.width in (0, width):
                if handed_out is not None and (handed_out is given_ids or handed_out is viewed):
                    fitting = [receipt]
                    break
                fitting.append(receipt)
        content, by_step = ids.tobytes(), width is not None
        if equal := [receipt for receipt in fitting if receipt.ids.tobytes() == content]:
            aligned = _sequences_if_any(equal, True)
        else:
            slices = [found for receipt in fitting for found in _slices(receipt, ids)]
            aligned = _sequences_if_any(slices, by_step)
        if len(aligned) == 1:
            return aligned[0]
        if aligned:
            places = np.arange(len(ids))
            return _agreed(_pooled(aligned), np.tile(places, len(aligned)), places, by_step)
        complete = [receipt for receipt in fitting if np.isin(ids, receipt.ids).all()]
        if found := _sequences_if_any(complete or fitting, by_step):
            pool = _pooled(found)
            return _agreed(pool, pool.ids, ids, by_step) if np.isin(ids, pool.ids).all() else None
        return None


def dumped(receipt: Receipt) -> Dump:
    fields = receipt._asdict().items()
    return {name: Stream.of(v) if isinstance(v, np.ndarray) else v for name, v in fields}


def _sequences_if_any(receipts: list[Receipt], are_preferred: bool) -> list[Receipt]:
    """An update that fits both a sequence and a transition is taken to be for the sequence."""
    sequences = [receipt for receipt in receipts if receipt.width]
    return sequences if sequences and are_preferred else receipts


def _slices(receipt: Receipt, ids: Array) -> list[Receipt]:
    """Every run of consecutive entries that has these ids."""
    places = [slice(start, start + len(ids)) for start in np.flatnonzero(receipt.ids == ids[0])]
    return [receipt.take(place) for place in places if np.array_equal(receipt.ids[place], ids)]


def _pooled(receipts: list[Receipt]) -> Receipt:
    """All entries in one receipt. Among sequences, a transition is one of a single step."""
    ids, width = np.concatenate([r.ids for r in receipts]), max(r.width for r in receipts)
    steps, first = np.full((len(ids), max(width, 1)), PADDING), 0
    for receipt in receipts:
        grid = receipt.ids[:, None] if receipt.step_ids is None else receipt.step_ids
        steps[first : first + len(grid), : grid.shape[1]] = grid
        first += len(grid)
    alive = [receipt.alive for receipt in receipts if receipt.alive is not None]
    are_alike = len(alive) == len(receipts) and len({each.shape[1:] for each in alive}) == 1
    all_alive = np.concatenate(alive) if are_alike else None
    return Receipt(ids, steps if width else None, all_alive, width)


def _agreed(pool: Receipt, keys: Array, wanted: Array, by_step: bool) -> Receipt:
    """For each `wanted` key, what all the entries of `pool` with that key agree on.

    An update may be for any of them, so it sets only the steps that all their windows have. With
    errors `by_step`, only those count that count in all of them.
    """
    order = keys.argsort(kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    chosen = distinct.searchsorted(wanted)

    def over_all(reduction: np.ufunc, values: Array) -> Array:
        return np.asarray(reduction.reduceat(values[order], starts)[chosen])

    ids, steps, alive, width = pool.take(order[starts[chosen]])
    if pool.alive is not None:
        alive = over_all(np.logical_and, pool.alive)
    if steps is not None and (grid := pool.step_ids) is not None:
        # The ids along a window rise, so the steps that all have lie between two ids.
        lowest = over_all(np.maximum, np.where(grid < 0, grid.max(), grid).min(axis=1))
        highest = over_all(np.minimum, grid.max(axis=1))
        is_shared = (steps >= lowest[:, None]) & (steps <= highest[:, None])
        is_counted = over_all(np.logical_and, grid >= 0) if by_step else steps >= 0
        steps = np.where(is_counted, np.where(is_shared, steps, ids[:, None]), BURN_IN)
    return Receipt(ids, steps, alive, width)
