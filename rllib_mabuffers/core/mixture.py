"""Several stores, drawn as one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .columns.schema import Schema
from .common.nests import Array
from .selection.quota import Mass, Quota, is_worth_listing, top_up
from .store import STATE, Commit, Part, Query, Sample, Store, Updates

ID_BITS = 40
"""An id in a mixture is its source's number, followed by this many bits of the source's own id.

A *source* is a store in one of its lives. A shard that is restarted becomes a new source.
"""
_STEPS, _DEMONSTRATIONS = range(2)

Requests = Mapping[Hashable, Mapping[int, tuple[int, Query]]]
"""For each of several samples, the count and the query to ask of each store."""


class Mixture:
    """A `Store` that splits each sample among `stores`, by their mass or by a `share`.

    By mass, a sample is distributed as if one store held all items, and its weights are normalised
    by the smallest mass of all. That is how shards are drawn.

    With a `share` there are two stores: a buffer's steps, and its demonstrations. Those give
    ``share()`` of each sample, or all of it where nothing else can be drawn. Each store then
    normalises its own weights.
    """

    def __init__(
        self, stores: Sequence[Store], schema: Schema, share: Callable[[], float] | None = None
    ) -> None:
        self._stores, self._schema, self._share = stores, schema, share

    def mass(self, query: Query) -> Mass:
        return Mass.sum(self._masses(query).values())

    def sample(self, rng: np.random.Generator, count: int, beta: float, query: Query) -> Sample:
        if self._share is None:
            return self.sample_each(rng, count, beta, {None: query})[None]
        masses = self._masses(query)
        shared = int(count * self._share() + rng.random()) if len(masses) == 2 else count
        counts = (
            {_DEMONSTRATIONS: shared, _STEPS: count - shared} if _DEMONSTRATIONS in masses else {}
        )
        asked = {index: number for index, number in counts.items() if number}
        samples = {
            index: self.tagged(self._stores[index].sample(rng, number, beta, query), index)
            for index, number in (asked or {min(masses, default=_STEPS): count}).items()
        }
        if len(samples) == 1:
            return samples.popitem()[1]
        return self._with_demonstrations(samples[_STEPS], samples[_DEMONSTRATIONS])

    def sample_each(
        self, rng: np.random.Generator, count: int, beta: float, queries: Mapping[Hashable, Query]
    ) -> dict[Hashable, Sample]:
        """A sample by mass for each query. The stores are asked for all of them at once."""
        plans = {key: _Plan(rng, count, query, self._masses) for key, query in queries.items()}

        def draw_round(lacking: Mapping[Hashable, Quota]) -> dict[Hashable, int]:
            requests = {key: asked for key in lacking if (asked := plans[key].next_round(rng))}
            replies = self._ask(rng, requests).items()
            return {key: plans[key].take_in(samples) for key, samples in replies}

        top_up({key: plan.quota for key, plan in plans.items()}, draw_round)
        return {key: plan.assembled(rng, beta, self._schema) for key, plan in plans.items()}

    def stage_update(self, updates: Updates) -> Commit:
        commits = []
        for index, part in self.split(updates, len(self._stores)).items():
            untagged = {key: (ids - (index << ID_BITS), e) for key, (ids, e) in part.items()}
            commits.append(self._stores[index].stage_update(untagged))

        def commit() -> None:
            for each in commits:
                each()

        return commit

    @staticmethod
    def tagged(sample: Sample, source: int) -> Sample:
        """`sample` with the number of its source in its ids and its episodes' numbers."""

        def tag(ids: Array) -> Array:
            return np.where(ids < 0, ids, ids + (source << ID_BITS))

        def tag_part(part: Part) -> Part:
            ids, step_ids, episodes = map(tag, (part.ids, part.step_ids, part.episodes))
            return part._replace(ids=ids, step_ids=step_ids, episodes=episodes)

        if not source:
            return sample
        parts = {key: tag_part(part) for key, part in sample.parts.items()}
        return sample._replace(ids=tag(sample.ids), parts=parts)

    @staticmethod
    def sources_of(ids: Array) -> Array:
        """The source of each id. A negative id, such as padding, goes with the id before it."""
        previous = np.maximum.accumulate(np.where(ids < 0, 0, np.arange(len(ids))))
        return np.asarray(np.maximum(ids[previous], 0) >> ID_BITS)

    @staticmethod
    def untagged(ids: Array) -> Array:
        """The ids without their source's number. Negative ones are kept."""
        return np.where(ids < 0, ids, ids & (1 << ID_BITS) - 1)

    @classmethod
    def split(cls, updates: Updates, stores: int) -> dict[int, Updates]:
        """Each store's part of `updates`. Store i has the sources i, i + `stores`, and so on."""
        parts: dict[int, Any] = {}
        for key, (ids, errors) in updates.items():
            homes = cls.sources_of(ids) % stores
            for index in np.unique(homes).tolist():
                parts.setdefault(index, {})[key] = ids[homes == index], errors[homes == index]
        return parts

    def _masses(self, query: Query) -> dict[int, Mass]:
        """The mass of each store that has items."""
        masses = enumerate(store.mass(query) for store in self._stores)
        return {index: mass for index, mass in masses if mass.items}

    def _ask(self, rng: np.random.Generator, requests: Requests) -> dict[Hashable, list[Sample]]:
        """The stores' samples for one round, tagged, and with a beta of 1."""
        return {
            key: [
                self.tagged(self._stores[index].sample(rng, count, 1.0, query), index)
                for index, (count, query) in by_store.items()
            ]
            for key, by_store in requests.items()
        }

    def _with_demonstrations(self, sample: Sample, demonstrations: Sample) -> Sample:
        if (STATE in sample.parts) != (STATE in demonstrations.parts):
            raise ValueError("demonstrations and other steps must both have a state, or neither")
        for key in sample.parts.keys() & demonstrations.parts.keys():
            _cast_floats(demonstrations.parts[key], sample.parts[key])
        try:
            return Sample.join([sample, demonstrations], self._schema)
        except ValueError as error:
            raise ValueError(f"the demonstrations do not fit the other steps: {error}") from None


class _Plan:
    """One sample by mass, over the rounds that it takes.

    Each round's draws are divided among the stores. A draw that misses is made again in the next
    round, since a store that made it again by itself would get more than its share.
    """

    def __init__(
        self, rng: np.random.Generator, count: int, query: Query,
        masses_of: Callable[[Query], Mapping[int, Mass]],
    ) -> None:  # fmt: skip
        self._query = query._replace(min_steps=0, replay_ratio=1.0, misses="drop")
        self._masses_of, self._masses = masses_of, masses_of(self._query)
        self._total = total = Mass.sum(self._masses.values())
        if total.items == total.steps and query.replay_ratio == 1:
            self.quota = Quota.of_steps(count and max(count, query.min_steps), query.steps_per_draw)
        else:
            self.quota = Quota(count, query.min_steps, total)
            self.quota.mix_in(query.replay_ratio, rng)
        self._rounds: list[list[Sample]] = []
        self._drawn = 0

    def next_round(self, rng: np.random.Generator) -> dict[int, tuple[int, Query]]:
        """Divide the drawn items among the stores by their mass, and the fresh ones evenly."""
        if self._query.misses == "drop" and is_worth_listing(self._drawn, self._total.items):
            self._query = self._query._replace(misses="exclude")
            self._masses = self._masses_of(self._query)
        if not (masses := self._masses):
            return {}
        totals, quota = np.array([mass.total for mass in masses.values()]), self.quota
        drawn, fresh = rng.multinomial(quota.replayed, totals / totals.sum()), [0] * len(masses)
        if quota.fresh:
            waiting = [mass.fresh for mass in masses.values()]
            fresh = rng.multivariate_hypergeometric(waiting, quota.fresh).tolist()
        self._drawn += quota.replayed
        requests = {
            index: (count, self._query._replace(fresh=first))
            for index, count, first in zip(masses, drawn.tolist(), fresh, strict=True)
            if count or first
        }
        return requests or {next(iter(masses)): (0, self._query._replace(fresh=0))}

    def take_in(self, samples: list[Sample]) -> int:
        """Keep a round's samples, and return their steps. An entry has one unless it says so."""
        samples = [s if len(s.steps) else s._replace(steps=np.ones_like(s.ids)) for s in samples]
        self._rounds.append(samples)
        return sum(sample.total_steps for sample in samples)

    def assembled(self, rng: np.random.Generator, beta: float, schema: Schema) -> Sample:
        """The fresh entries, and then each round's drawn ones in random order."""
        rounds = self._rounds
        if not (samples := [sample for replies in rounds for sample in replies]):
            return Sample.of_nothing()
        least = min([self._total.least, *(sample.least for sample in samples)])
        joined = Sample.join(samples, schema)
        sizes = [len(sample.ids) for sample in samples]
        is_fresh = np.concatenate([np.arange(len(s.ids)) < s.fresh for s in samples])
        scales = np.repeat([least / sample.least for sample in samples], sizes)
        weights = np.where(is_fresh, 1.0, (joined.weights * scales) ** beta)
        round_of = np.repeat([n for n, replies in enumerate(rounds) for _ in replies], sizes)
        drawn = (np.flatnonzero(~is_fresh & (round_of == n)) for n in range(len(rounds)))
        order = np.concatenate([np.flatnonzero(is_fresh), *map(rng.permutation, drawn)])
        kept, excess = self.quota.cut(joined.steps[order])
        sample = joined._replace(weights=weights).take(order[:kept])
        return sample._replace(excess=excess, fresh=min(kept, int(is_fresh.sum())), least=least)


def _cast_floats(values: Any, like: Any) -> Any:
    """`values`, whose floats have the width of those in `like`. Dicts are changed in place."""
    if isinstance(values, dict) and isinstance(like, dict):
        values |= {key: _cast_floats(values[key], like[key]) for key in values.keys() & like.keys()}
    elif isinstance(values, tuple) and isinstance(like, tuple) and len(values) == len(like):
        return tuple(map(_cast_floats, values, like))
    elif type(values) is type(like) is np.ndarray and values.dtype.kind == like.dtype.kind == "f":
        return values.astype(like.dtype, copy=False)
    return values
