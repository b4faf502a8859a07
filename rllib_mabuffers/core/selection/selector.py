"""Which items are held, and how they are drawn: uniformly, or by priority."""

import copy
import warnings

import numpy as np

from ..common import ring
from ..common.dumps import Dump, Stream
from ..common.kernel import kernel
from ..common.memory import allocate
from ..common.nests import Array
from . import masses, tree
from .prioritization import PriorityRule, check_priorities

_NO_PRIORITIES = np.empty(0)


class Selector:
    """Draws uniformly from the ids `head` to `tail`. `PrioritySelector` adds priorities."""

    def __init__(self) -> None:
        self.head = self.tail = 0
        self.largest = 1.0
        """The largest priority that an update has set, and at least 1. New items default to it."""
        self.dropped_updates = 0
        self.sample_age = 0.0
        """How many items were newer than those of the latest draw, on average."""

    def __len__(self) -> int:
        return self.tail - self.head

    @property
    def nbytes(self) -> int:
        return 0

    def resized(self, size: int) -> "Selector":
        """This selector, or a copy, with room for `size` items. Those held must fit."""
        return self

    def watch(self, largest: float) -> None:
        """Warn if the priority `largest` is so high that its p ** alpha will be clipped."""

    def advance(
        self, head: int, tail: int, priorities: Array | None = None, floor: float | None = None
    ) -> None:
        """Evict the items before `head`, and admit those up to `tail`.

        `priorities` has one entry for each new item. NaN or None mean the largest so far.
        They are raised to `floor`, which is the rule's eps by default.
        """
        self.head, self.tail = head, tail

    def draw(self, rng: np.random.Generator, count: int, beta: float) -> tuple[Array, Array]:
        """`count` independent draws: the ids, and their importance weights."""
        ids, weights = np.empty(count, np.int64), rng.random(count)
        self.sample_age = masses.draw_evenly(weights, ids, self.head, self.tail)
        return ids, weights

    def draw_among(
        self, ids: Array, rng: np.random.Generator, count: int, beta: float
    ) -> tuple[Array, Array]:
        """As `draw`, from the held items `ids` alone. O(len(ids))."""
        item_masses = self.masses_of(ids)
        chosen = rng.choice(len(ids), count, p=item_masses / item_masses.sum())
        self.sample_age = masses.mean_age(ids[chosen], self.tail)
        return ids[chosen], (self.least / item_masses[chosen]) ** beta

    def draw_distinct(self, rng: np.random.Generator, count: int) -> Array:
        """`count` different ids, drawn evenly whatever their priorities. So many must be held."""
        ids: Array = self.head + rng.choice(len(self), count, replace=False)
        self.sample_age = masses.mean_age(ids, self.tail)
        return ids

    def update(self, ids: Array, errors: Array, eps: float | None = None) -> None:
        """Set priorities from errors that `check_update` has passed. `eps` overrides the rule's."""

    def priorities(self) -> Array:
        """The priorities before the exponent, oldest first."""
        return np.ones(len(self))

    def priorities_of(self, ids: Array) -> Array:
        """The priorities of the held items `ids`, before the exponent."""
        return np.ones(len(ids))

    def masses_of(self, ids: Array) -> Array:
        """p ** alpha of the held items `ids`."""
        return np.ones(len(ids))

    def largest_held(self) -> float:
        """The largest priority of the items held, or 1 if there are none."""
        return 1.0

    def mass(self) -> tuple[float, float]:
        """The sum and the minimum of p ** alpha, which a `Mixture` needs from each store."""
        return float(len(self)), 1.0

    @property
    def least(self) -> float:
        """The minimum of p ** alpha."""
        return 1.0

    def health(self, debug: bool) -> dict[str, float]:
        """Monitoring statistics. `debug` adds those of the priorities, in O(items held)."""
        figures = {"mean_sample_age": self.sample_age, "dropped_updates": self.dropped_updates}
        if debug and len(self):
            held = self.priorities()
            spread = {"min": held.min(), "mean": held.mean(), "max": held.max(), "std": held.std()}
            figures |= {f"priority_{name}": float(value) for name, value in spread.items()}
        return figures

    def check_update(self, ids: Array, errors: Array) -> None:
        """Refuse errors that are not finite, and ids that have never been issued."""
        bad, largest = _first_bad(ids, errors, self.tail)
        if bad >= 0 and not np.isfinite(errors[bad]):
            raise ValueError(f"errors must be finite, got {errors[bad]} at index {bad}")
        if bad >= 0:
            raise ValueError(f"batch_indexes must be ids below {self.tail}, got {ids[bad]}")
        self.watch(largest)

    def dump(self) -> Dump:
        return {"head": self.head, "tail": self.tail, "dropped_updates": self.dropped_updates}

    def restore(self, dump: Dump, head: int) -> None:
        """Fill this new selector from a dump, keeping the items from `head` on."""
        self.head = self.tail = head
        self.dropped_updates = int(dump["dropped_updates"])
        self._restore_items(dump)

    def _restore_items(self, dump: Dump) -> None:
        self.advance(self.head, int(dump["tail"]))


class PrioritySelector(Selector):
    """Draws in proportion to p ** alpha from a sum tree, in O(log size) per item."""

    def __init__(self, priority_rule: PriorityRule) -> None:
        super().__init__()
        self._alpha, self._eps = priority_rule
        self._warning_threshold = masses.MOST_MASS ** (1 / max(self._alpha, 0.5))
        self.clear(0)

    @property
    def nbytes(self) -> int:
        return priority_bytes(len(self))

    def clear(self, size: int) -> None:
        """Forget the items held, and make room for `size` of them."""
        self._priorities, self.tail = allocate((size,), np.float64), self.head
        self._nodes, self._levels = tree.new_tree(size)
        self._maxima: Array | None = None

    def resized(self, size: int) -> Selector:
        if size == len(self._priorities):
            return self
        other = copy.copy(self)
        other.clear(size)
        if len(self):
            other.advance(self.head, self.tail, self.priorities(), 0.0)
        return other

    def advance(
        self, head: int, tail: int, priorities: Array | None = None, floor: float | None = None
    ) -> None:
        masses.advance(
            self._nodes, self._levels, self._priorities,
            _NO_PRIORITIES if priorities is None else priorities, self.head, self.tail, head, tail,
            self._alpha, self._eps if floor is None else floor, self.largest,
        )  # fmt: skip
        if self._maxima is not None:
            for changed in (np.arange(self.head, head), np.arange(self.tail, tail)):
                tree.refresh_maxima(self._maxima, self._priorities, changed, head, tail)
        self.head, self.tail = head, tail

    def draw(self, rng: np.random.Generator, count: int, beta: float) -> tuple[Array, Array]:
        ids, ratios, size = np.empty(count, np.int64), rng.random(count), self._priorities.size
        self.sample_age = masses.draw(
            self._nodes, self._levels, ratios, ids, self.head, self.tail, size
        )
        ratios **= beta  # NumPy's power is vectorised, and a kernel's is not.
        return ids, ratios

    def update(self, ids: Array, errors: Array, eps: float | None = None) -> None:
        if not len(self):  # There may be no room at all, as after `resized(0)`.
            self.dropped_updates += len(ids)
            return
        dropped, largest = masses.update(
            self._nodes, self._levels, self._priorities, ids, errors,
            self.head, self._alpha, self._eps if eps is None else eps,
        )  # fmt: skip
        if self._maxima is not None:
            tree.refresh_maxima(self._maxima, self._priorities, ids, self.head, self.tail)
        self.dropped_updates += dropped
        if largest > self.largest:
            self.largest = largest

    def watch(self, largest: float) -> None:
        if largest > self._warning_threshold and self._alpha * np.log(largest) > np.log(
            masses.MOST_MASS
        ):
            warnings.warn(
                f"A priority is past the limit, p ** alpha = {masses.MOST_MASS:g}. All that are "
                "past it are drawn equally often. Has training diverged?",
                stacklevel=1,  # From one place and with one text, so that Python shows it once.
            )

    def priorities(self) -> Array:
        return self._stream().read()

    def priorities_of(self, ids: Array) -> Array:
        return self._priorities.take(ids % len(self._priorities))

    def masses_of(self, ids: Array) -> Array:
        return self._nodes.take(ids % len(self._priorities))

    def largest_held(self) -> float:
        """The first call builds a tree, which adds and updates then keep in O(log size) an item."""
        if not len(self):
            return 1.0
        if self._maxima is None:
            maxima, held = np.zeros(2 * len(self._priorities)), np.arange(self.head, self.tail)
            tree.refresh_maxima(maxima, self._priorities, held, self.head, self.tail)
            self._maxima = maxima
        return float(self._maxima[1])

    def mass(self) -> tuple[float, float]:
        return tree.total(self._nodes, self._levels), self.least

    @property
    def least(self) -> float:
        return tree.smallest(self._nodes, self._levels)

    def dump(self) -> Dump:
        return super().dump() | {"largest": self.largest, "priorities": self._stream()}

    def _stream(self) -> Stream:
        return Stream.of(self._priorities, ring.slots(self.head, self.tail, len(self._priorities)))

    def _restore_items(self, dump: Dump) -> None:
        if "priorities" not in dump:
            super()._restore_items(dump)
            return
        self.largest = float(check_priorities([dump["largest"]], "the largest priority")[0])
        end = dump["head"]
        for chunk in dump["priorities"].expect(np.float64, dump["tail"] - end).chunks():
            end += len(chunk)
            if end > self.tail:
                kept = check_priorities(chunk[self.tail - end :], "priorities")
                self.advance(self.head, end, kept, 0.0)


def priority_bytes(items: int) -> int:
    """What the priorities of so many items take, with their tree."""
    return items * 8 + items * 72 // 7


def new_selector(priority_rule: PriorityRule | None) -> Selector:
    """A selector that draws by `priority_rule`, or evenly if there is none."""
    return Selector() if priority_rule is None else PrioritySelector(priority_rule)


@kernel
def _first_bad(ids: Array, errors: Array, tail: int) -> tuple[int, float]:
    """The index of the first update that cannot be made, or -1; and the largest error."""
    largest = 0.0
    for i in range(len(ids)):
        if not (0 <= ids[i] < tail and np.isfinite(errors[i])):
            return i, largest
        largest = max(largest, abs(errors[i]))
    return -1, largest
