"""Draws from all shards as if they were one buffer.

A shard is picked with probability mass / total mass, and then picks an item with probability
p ** alpha / mass. Weights are taken against the least p ** alpha of all shards.
"""

import math
from collections.abc import Hashable, Mapping

import numpy as np
from ray.rllib.policy.sample_batch import SampleBatch

from ..batches.dressing import padded_batch, plain_batch
from ..batches.lockstep import OFFSET
from ..batches.settings import Settings
from ..core.data import Array, select
from .holding import Draw, Tally
from .parcel import Parcel


class Order:
    """One table's share of a sample: what to ask the shards for, and what they have sent."""

    def __init__(
        self,
        tallies: Mapping[int, Tally],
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
            self._mix(number, replay_ratio)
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
        return asked or {shards[0]: (0, 0)}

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
        batches = {key: self._batch(parcel, key, last_steps) for key in parcel.parts}
        return {key: batch for key, batch in batches.items() if batch.count or not steps}, steps

    def _sum(self, field: str) -> int:
        return sum(getattr(tally, field) for tally in self._tallies.values())

    def _mix(self, number: int, ratio: float) -> None:
        """Share the sample between fresh and replayed items, by the mix-in buffer's rules."""
        for_least = math.ceil(self._least_steps * self._items_per_step)
        wanted = max(number, for_least)
        quota = math.floor(wanted * (1 - ratio) + self._rng.random())
        self._new = min(quota, self._sum("fresh"))
        if number < for_least:
            self._limit = self._least_steps
        if self._least_steps or math.isclose(self._new, wanted * (1 - ratio)):
            self._old = wanted - self._new
        else:
            in_ratio = math.floor(self._new * ratio / (1 - ratio) + self._rng.random())
            self._old = min(wanted - quota, in_ratio)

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

    def _batch(self, parcel: Parcel, policy_id: Hashable, last_steps: int) -> SampleBatch:
        settings, (data, lengths) = self._settings, parcel.parts[policy_id]
        offsets = data.pop(OFFSET, None)
        if last_steps:
            others = int(lengths[:-1].sum())
            kept = last_steps if offsets is None else int((offsets[others:] < last_steps).sum())
            lengths[-1] = min(lengths[-1], kept)
            data = select(data, slice(others + lengths[-1]))
        if ranked := settings.ranking is not None:
            data["weights"] = parcel.values.repeat(lengths)
            data["batch_indexes"] = parcel.ids.repeat(lengths)
        if settings.storage_unit == "sequences":
            width = settings.replay_sequence_length
            row_ids = parcel.ids.repeat(width)
            if last_steps:
                row_ids[len(row_ids) - width + last_steps :] = -1
            return padded_batch(data, lengths, width, row_ids if ranked else None)
        return plain_batch(data, int(lengths.sum()), lengths)
