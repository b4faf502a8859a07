"""One group of a table, such as one policy's rows."""

import contextlib

from ..columns.rows import Rows
from ..common import ring
from ..common.dumps import Dump
from ..common.nests import Array, ranges
from ..selection.selector import Selector
from .spans import Lengths, Spans


class Group:
    """Rows that share their columns, such as one policy's, and the items they belong to."""

    def __init__(self, rows: Rows, spans: Spans, selector: Selector, clock: Spans) -> None:
        self.rows = rows
        self.spans = spans
        self.selector = selector
        """Draws single rows. Its ids are their positions."""
        self._clock = clock

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.selector.nbytes

    @property
    def steps(self) -> int:
        """The total steps of the items in which this group has rows."""
        return steps_taken(self.spans, self._clock)

    def locate(self, ids: Array) -> tuple[Array, Lengths]:
        """The positions of the rows of items `ids`, and how many each has."""
        if self.spans.one_each and self.spans.items == self._clock.items:
            return ids, None
        starts, lengths = self.spans.bounds(ids)
        return ranges(starts, lengths), lengths

    def trim(self) -> None:
        """Shrink the ring buffer if more than half of it is empty."""
        if size := ring.smaller(len(self.rows), self.rows.size):
            # If the smaller copy cannot be allocated, keep the large ring buffer.
            with contextlib.suppress(ValueError, MemoryError):
                self.spans.trim()
                selector = self.selector.resized(size)
                self.rows.shrink(size)
                self.selector = selector

    def dump(self, head: int, tail: int) -> Dump:
        return {
            "spans": self.spans.dump(head, tail),
            "selector": self.selector.dump(),
            "rows": self.rows.dump(),
        }


def steps_taken(spans: Spans, clock: Spans) -> int:
    """The total steps of the items that have positions in `spans`. `clock` has their steps."""
    if clock.one_each:
        return len(spans)
    if len(spans) == len(clock):
        return clock.tail - clock.start(clock.oldest)
    return int(clock.bounds(spans.taking())[1].sum())
