"""Samples from several stores, such as the tables of shards, as if they were one.

A store is picked with probability mass / total mass, and then picks an item with probability p **
alpha / mass. Importance weights are normalised by the smallest p ** alpha of all stores. So a
sample is distributed as if one store held all items. The stores may be in other processes: the
caller sends them the requests and collects their `Share`s.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .columns.schema import Schema
from .common.nests import Array
from .items.values import Sample
from .selection.quota import Mass, Quota, top_up
from .table import Share

ID_BITS = 40
"""An id in a mixture is its source's number, followed by this many bits of the source's own id."""

_SUMMED_STATS = ("added_count", "sampled_count", "est_size_bytes", "num_entries", "dropped_updates")


class Mixture:
    """Plans and assembles one sample from several stores, given the `Mass` of each.

    It works in rounds. `split` says what to ask of each store, and `receive` takes the replies.
    `fill` repeats this until the quota is met, and `sample` joins the result. The other arguments
    are as in `Table.sample`.
    """

    def __init__(
        self,
        masses: Mapping[int, Mass],
        rng: np.random.Generator,
        count: int,
        *,
        min_steps: int = 0,
        replay_ratio: float = 1.0,
    ) -> None:
        self._masses, self._rng = dict(masses), rng
        self._rounds: list[Sequence[Share]] = []
        items, steps, fresh, total, least = zip(*masses.values(), strict=True)
        self._mass = Mass(sum(items), sum(steps), sum(fresh), sum(total), min(least))
        self.quota = Quota(count, min_steps, self._mass)
        self.quota.mix_in(replay_ratio, rng)

    def split(self) -> dict[int, tuple[int, int]]:
        """The next round's requests: ``{store: (fresh, replayed)}``, for `Table.share`."""
        stores, masses = list(self._masses), self._masses.values()
        totals = np.array([mass.total for mass in masses])
        replayed = self._rng.multinomial(self.quota.replayed, totals / totals.sum())
        fresh = np.zeros_like(replayed)
        if self.quota.fresh:
            waiting = [mass.fresh for mass in masses]
            fresh = self._rng.multivariate_hypergeometric(waiting, self.quota.fresh)
        asked = np.flatnonzero(fresh + replayed)
        return {stores[i]: (int(fresh[i]), int(replayed[i])) for i in asked}

    @staticmethod
    def fill(
        mixtures: Mapping[Hashable, "Mixture"],
        ask: Callable[[list[Hashable]], Mapping[Hashable, Sequence[Share]]],
    ) -> None:
        """Run rounds for several mixtures at once, until each has met its quota.

        `ask` is given the keys of the mixtures that need another round. It sends the requests from
        their `split`, and returns the shares by key.
        """

        def draw_round(quotas: Mapping[Hashable, Quota]) -> dict[Hashable, int]:
            return {key: mixtures[key].receive(own) for key, own in ask(list(quotas)).items()}

        top_up({key: mixture.quota for key, mixture in mixtures.items()}, draw_round)

    def receive(self, shares: Sequence[Share]) -> int:
        """Keep the shares of one round. Returns how many steps they have in all."""
        self._rounds.append(shares)
        return sum(own.total_steps for share in shares for own in share[:2] if own is not None)

    def sample(self, beta: float, schema: Schema) -> Sample:
        """The fresh items, and then each round's replayed ones in random order."""
        shares = [share for own in self._rounds for share in own]
        least = min(self._mass.least, *(share.least for share in shares))
        samples = [share.fresh for share in shares if share.fresh is not None]
        order: list[Array] = [np.arange(sum(len(sample.ids) for sample in samples))]
        for own in self._rounds:
            for _, replayed, store_least in own:
                weights = (replayed.weights * (least / store_least)) ** beta
                samples.append(replayed._replace(weights=weights))
            count = sum(len(share.replayed.ids) for share in own)
            order.append(sum(map(len, order)) + self._rng.permutation(count))
        joined, index = Sample.join(samples, schema), np.concatenate(order)
        kept, excess = self.quota.cut(joined.steps[index])
        return joined.take(index[:kept])._replace(excess=excess)

    @staticmethod
    def part_of(count: int, share: float, rng: np.random.Generator) -> int:
        """A fixed `share` of `count` draws, rounded at random so that it is right on average."""
        return int(count * share + rng.random())

    @staticmethod
    def tagged(share: Share, source: int) -> Share:
        """`share` with the number of its source in its ids."""

        def tag(sample: Sample) -> Sample:
            return sample._replace(ids=sample.ids | source << ID_BITS)

        return Share(share.fresh and tag(share.fresh), tag(share.replayed), share.least)

    @staticmethod
    def sources_of(ids: Array) -> Array:
        """The source of each id. A -1, which marks padding, goes with the id before it."""
        return ids[np.maximum.accumulate(np.where(ids == -1, 0, np.arange(len(ids))))] >> ID_BITS

    @staticmethod
    def untagged(ids: Array) -> Array:
        """The ids without their source's number. Padding (-1) is kept."""
        return np.where(ids == -1, -1, ids & (1 << ID_BITS) - 1)

    @staticmethod
    def stats(figures: Sequence[Mapping[str, Any]], stores: int) -> dict[str, Any]:
        """Sum `Table.stats` over `stores` equally large stores. Missing ones count as empty."""
        totals = {name: sum(own[name] for own in figures) for name in _SUMMED_STATS}
        return totals | {"fill": sum(own["fill"] / stores for own in figures)}
