"""A pool's frames in a dump: a matrix of whole frames, or records of which some are deltas."""

from typing import Any

import numpy as np

from ..common.dumps import Stream
from ..common.nests import Array
from .frame_index import ENTRY, record_sizes


class SavedFrames:
    """One entry of a dump's frames, checked. Its arrays are indexed by number, so from 1."""

    def __init__(self, node: Any) -> None:
        if isinstance(node, Stream):
            self.records, (count, self.words) = node, node.shape
            described = np.zeros((count, 2), np.int64)
        else:
            self.records, self.words, described = (
                node["records"],
                node["words"],
                node["deltas"].read(),
            )
        if (
            self.records.dtype != np.uint64
            or described.dtype != np.int64
            or type(self.words) is not int
            or self.words < 1
        ):
            raise ValueError("the frames are malformed")
        self.keys, self.changes = (np.append(0, column) for column in described.T)
        is_delta = self.keys > 0
        if (
            not 0 <= self.keys.min() <= self.keys.max() < len(self.keys)
            or not 0 <= self.changes.min() <= 5 * int(self.changes.max()) < 8 * self.words
            or is_delta[self.keys].any()
            or (is_delta != (self.changes > 0)).any()
        ):
            raise ValueError("the frames' deltas are malformed")
        self.sizes = np.append(0, record_sizes(self.changes[1:], self.words))
        if 8 * self.sizes.sum() != self.records.nbytes:
            raise ValueError("the frames do not match their sizes")

    def uses(self, references: list[Array]) -> Array:
        """How many of the stacks in `references`, and of the deltas in use, refer to each frame."""
        uses = np.zeros(len(self.keys), np.int64)
        for numbers in filter(len, references):
            partial = (numbers.min(axis=1) == 0) & (numbers[:, 0] != 0)
            if not 0 <= numbers.min() <= numbers.max() < len(uses) or partial.any():
                raise ValueError("a stack refers to a frame that is missing")
            uses += np.bincount(numbers.ravel(), minlength=len(uses))
        uses += np.bincount(self.keys[uses > 0], minlength=len(uses))
        uses[0] = 0
        return uses

    def keep(self, kept: Array) -> Array:
        """Leave out the frames that are not `kept`, except 0. Returns each one's new number."""
        wanted = kept[1:] if len(self.records.shape) == 2 else kept.repeat(self.sizes)
        numbers, kept = kept.cumsum(), np.append(True, kept[1:])
        self.records, self.keys = self.records.only(wanted), numbers[self.keys[kept]]
        self.changes, self.sizes = self.changes[kept], self.sizes[kept]
        return numbers

    def bytes_per_use(self, references: list[Array]) -> float:
        """As `FramePool.bytes_per_use` would be, with these stacks."""
        held, uses = self.uses(references) > 0, sum(numbers.size for numbers in references)
        return float(8 * self.sizes[held].sum() + ENTRY.itemsize * held.sum()) / max(1, uses)
