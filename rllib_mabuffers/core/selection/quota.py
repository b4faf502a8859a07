"""How many items a sample needs, and the one loop that draws until it has them."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from ..common.nests import Array
from .selector import Selector

Key = TypeVar("Key", bound=Hashable)

_BLOCK = 1 << 14


class Draw(NamedTuple):
    """The ids of drawn items, and their importance weights."""

    ids: Array
    weights: Array


NO_DRAW = Draw(np.empty(0, np.int64), np.empty(0))


class Mass(NamedTuple):
    """A store's totals: enough to plan a sample, or to split one among several stores."""

    items: int = 0
    steps: int = 0
    fresh: int = 0
    """The items that the mix-in has not served yet."""
    total: float = 0.0
    """The sum of p ** alpha."""
    least: float = math.inf
    """The minimum of p ** alpha, by which importance weights are normalised."""

    @classmethod
    def sum(cls, masses: Iterable["Mass"]) -> "Mass":
        items, steps, fresh, total, least = zip(cls(), *masses, strict=True)
        return cls(sum(items), sum(steps), sum(fresh), sum(total), min(least))


class Quota:
    """The items to ask for in the next round of one sample: `fresh` ones and `replayed` ones.

    A sample of `count` items that would have fewer than `min_steps` steps is topped up with
    further draws. Its last item is then cut short, so that it has exactly that many steps.

    Args:
        mass: The store's totals, which give the mean steps per item. Without them, each
            round asks for twice as many items as the one before.
        fresh: How many fresh items come before the `count` drawn ones.
    """

    def __init__(
        self, count: int, min_steps: int = 0, mass: Mass | None = None, fresh: int = 0
    ) -> None:
        self.fresh, self.replayed = fresh, count
        self._count, self._mass = count, mass
        self._min_steps = self._missing_steps = min_steps if count else 0
        self._cut_to_min_steps = mass is None
        if mass is not None and mass.items == mass.steps:
            self.replayed = max(count, self._min_steps)

    @classmethod
    def of_steps(cls, steps: int, longest: int) -> "Quota":
        """The quota for items that each give from 0 to `longest` steps."""
        return cls(-(-steps // longest), steps)

    def mix_in(self, replay_ratio: float, rng: np.random.Generator) -> None:
        """Start with fresh items, so that `replay_ratio` of the sample is replayed."""
        if replay_ratio == 1 or not self._count or self._mass is None:
            return

        def rounded(value: float) -> int:
            """Up or down at random, so that the mean is `value`."""
            return math.floor(value + rng.random())

        wanted = max(self._count, self._items_for(self._min_steps))
        share = rounded(wanted * (1 - replay_ratio))
        self.fresh, self._cut_to_min_steps = min(share, self._mass.fresh), wanted > self._count
        self.replayed = wanted - self.fresh
        if not (self._min_steps or math.isclose(self.fresh, wanted * (1 - replay_ratio))):
            # Keep the ratio when fresh items run short, or their share was rounded.
            matching = rounded(self.fresh * replay_ratio / (1 - replay_ratio))
            self.replayed = min(wanted - share, matching)

    def lacks_after(self, steps: int) -> bool:
        """Count the steps that a round gave. Returns whether another round is needed."""
        self._missing_steps -= steps
        if self._missing_steps > 0:
            self._cut_to_min_steps, self.fresh = True, 0
            self.replayed = (
                self._items_for(self._missing_steps) if self._mass else 2 * self.replayed
            )
        return self._missing_steps > 0

    def cut(self, steps: Array) -> tuple[int, int]:
        """Given the steps of all drawn items: how many to keep, and the last one's excess steps."""
        if not self._cut_to_min_steps or self._missing_steps > 0 or not len(steps):
            return len(steps), 0
        totals = steps.cumsum()
        last = int(totals.searchsorted(self._min_steps))
        return last + 1, totals.item(last) - self._min_steps

    def _items_for(self, steps: int) -> int:
        assert self._mass is not None
        return -(-steps * self._mass.items // max(1, self._mass.steps))


def top_up(
    quotas: Mapping[Key, Quota], draw_round: Callable[[Mapping[Key, Quota]], Mapping[Key, int]]
) -> None:
    """Draw round after round, for several samples at once, until each has met its quota.

    `draw_round` returns the steps that it drew for each key. It gives up on a sample by leaving its
    key out.
    """
    while quotas:
        steps = draw_round(quotas)
        quotas = {key: quotas[key] for key in steps if quotas[key].lacks_after(steps[key])}


def draw_to_quota(
    quota: Quota, draw: Callable[[Quota], Draw | None], steps_of: Callable[[Array], Array]
) -> tuple[Draw, int]:
    """`top_up` for one local sample. Returns the items, and the last one's excess steps.

    `draw` makes one round, or returns None to give up. Items with no steps are left out.
    """
    rounds = [(*NO_DRAW, NO_DRAW.ids)]

    def draw_round(_: object) -> dict[None, int]:
        if (drawn := draw(quota)) is None:
            return {}
        steps = steps_of(drawn.ids)
        rounds.append((*drawn, steps))
        return {None: int(steps.sum())}

    top_up({None: quota}, draw_round)
    ids, weights, steps = map(np.concatenate, zip(*rounds, strict=True))
    if not steps.all():
        ids, weights, steps = ids[steps > 0], weights[steps > 0], steps[steps > 0]
    kept, excess = quota.cut(steps)
    return Draw(ids[:kept], weights[:kept]), excess


def draw_useful(
    selector: Selector,
    rng: np.random.Generator,
    beta: float,
    steps: int,
    longest: int,
    steps_of: Callable[[Array], Array],
) -> Draw:
    """Draw items until they give `steps` steps, skipping the items that give none.

    `steps_of` maps ids to the steps that each gives, from 0 to `longest`. The result is empty if no
    item gives any.

    This starts as rejection sampling. But a rejected item gets no TD error and so keeps its
    priority, and such items can come to hold nearly all of the mass. So once the draws exceed a
    quarter of the items held, the useful items are listed, in O(items held), and drawn from
    directly.
    """
    drawn, useful = 0, None

    def draw(quota: Quota) -> Draw | None:
        nonlocal drawn, useful
        if useful is None and is_worth_listing(drawn, len(selector)):
            useful = useful_ids(selector, steps_of)
        drawn += quota.replayed
        if useful is None:
            return Draw(*selector.draw(rng, quota.replayed, beta))
        return (
            Draw(*selector.draw_among(useful, rng, quota.replayed, beta)) if len(useful) else None
        )

    return draw_to_quota(Quota.of_steps(steps, longest), draw, steps_of)[0]


def is_worth_listing(drawn: int, held: int) -> bool:
    """Whether a sample that still lacks steps should list the useful items, and stop rejecting."""
    return drawn > held // 4


def useful_ids(selector: Selector, steps_of: Callable[[Array], Array]) -> Array:
    held = np.arange(selector.head, selector.tail)
    blocks = np.split(held, range(_BLOCK, len(held), _BLOCK))
    return np.concatenate([ids[steps_of(ids) > 0] for ids in blocks])
