"""Draws from all shards as if they were one buffer.

A shard is picked with probability mass / total mass, and then picks an item with probability
p ** alpha / mass. Weights are taken against the least p ** alpha of all shards.
"""

import collections
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from ..batches.mixing import mix
from ..batches.output import to_sample_batch
from ..batches.settings import Settings
from ..core.common.nests import Array
from .client import ShardClient
from .parcel import Parcel
from .server import Draw, TableStatus


class Order:
    """One table's share of a sample: what to ask the shards for, and what they have sent."""

    def __init__(
        self,
        tallies: Mapping[int, TableStatus],
        number: int,
        settings: Settings,
        replay_ratio: float,
        rng: np.random.Generator,
    ) -> None:
        self._tallies, self._settings, self._rng = dict(tallies), settings, rng
        self._fresh: list[Parcel] = []
        self._drawn: list[list[Draw]] = []  # By round.
        self._items_per_step = self._sum("items") / self._sum("steps")
        self._least_steps = (settings.min_sample_size or 0) if number else 0
        self._limit: int | None = None
        self._new, self._old = 0, number
        if self._items_per_step == 1:
            self._old = max(number, self._least_steps)
        if replay_ratio < 1 and number:
            for_least = math.ceil(self._least_steps * self._items_per_step)
            self._new, self._old, enlarged = mix(
                number, self._sum("fresh"), replay_ratio, for_least, rng
            )
            self._limit = self._least_steps if enlarged else None
        self.wanted = bool(self._new or self._old or not number or self._least_steps)
        """False if the table is left out of the sample."""

    def requests(self) -> dict[int, tuple[int, int]]:
        """For each shard to ask, (fresh items, drawn items)."""
        shards, tallies = list(self._tallies), self._tallies.values()
        masses = np.array([tally.mass for tally in tallies])
        old = self._rng.multinomial(self._old, masses / masses.sum())
        new = np.zeros_like(old)
        if self._new:
            new = self._rng.multivariate_hypergeometric([t.fresh for t in tallies], self._new)
        asked = {shards[i]: (int(new[i]), int(old[i])) for i in np.flatnonzero(new + old)}
        # A shard whose columns no other has sends them even without rows. So a sample's columns
        # and dtypes do not depend on which shards it came from.
        covered = {self._tallies[shard].columns for shard in asked}
        for shard, tally in self._tallies.items():
            if tally.columns not in covered:
                covered.add(tally.columns)
                asked[shard] = 0, 0
        return asked

    def receive(self, draws: list[Draw]) -> bool:
        """Take the replies to `requests`. Returns whether the order is complete."""
        self._fresh += [draw.fresh for draw in draws if draw.fresh is not None]
        self._drawn.append(draws)
        parcels = [*self._fresh, *(draw.drawn for draws in self._drawn for draw in draws)]
        lacking = self._least_steps - sum(int(parcel.steps.sum()) for parcel in parcels)
        if lacking > 0:
            self._limit = self._least_steps
            self._new, self._old = 0, math.ceil(lacking * self._items_per_step)
        return lacking <= 0

    def batches(self, beta: float) -> tuple[dict[Hashable, SampleBatch], int]:
        """The rows by policy, and their steps."""
        parcel, last_steps = self._chosen(beta), 0
        steps = int(parcel.steps.sum())
        if self._limit is not None and steps > self._limit:
            last_steps, steps = int(parcel.steps[-1]) - steps + self._limit, self._limit
        batches = {
            key: to_sample_batch(
                data, lengths, parcel.ids, parcel.values, last_steps, self._settings
            )
            for key, (data, lengths) in parcel.parts.items()
        }
        return {key: batch for key, batch in batches.items() if batch.count or not steps}, steps

    def _sum(self, field: str) -> int:
        return sum(getattr(tally, field) for tally in self._tallies.values())

    def _chosen(self, beta: float) -> Parcel:
        """The fresh items, then each round's draws in random order, with their weights."""
        leasts = [draw.least for draws in self._drawn for draw in draws]
        least = min(*leasts, *(tally.least for tally in self._tallies.values()))
        parcels = list(self._fresh)
        order: list[Array] = [np.arange(sum(len(parcel.ids) for parcel in parcels))]
        for draws in self._drawn:
            for _, drawn, own_least in draws:
                parcels.append(drawn._replace(values=(drawn.values * (least / own_least)) ** beta))
            count = sum(len(draw.drawn.ids) for draw in draws)
            order.append(sum(map(len, order)) + self._rng.permutation(count))
        joined, index = Parcel.join(parcels), np.concatenate(order)
        if self._limit is not None:
            index = index[: 1 + joined.steps[index].cumsum().searchsorted(self._limit)]
        return joined.take(index)


def fill(client: ShardClient, orders: Mapping[Hashable, Order]) -> bool:
    """Ask the shards until the orders are complete. Returns False if one fails to serve."""
    while orders:
        asked: dict[int, dict[Hashable, Any]] = collections.defaultdict(dict)
        for key, order in orders.items():
            for index, request in order.requests().items():
                asked[index][key] = request
        replies = client.call("draw", {index: (a,) for index, a in asked.items()})
        if any(len(replies.get(index, ())) < len(asked[index]) for index in asked):
            return False
        orders = {
            key: order
            for key, order in orders.items()
            if not order.receive([draws[key] for draws in replies.values() if key in draws])
        }
    return True
