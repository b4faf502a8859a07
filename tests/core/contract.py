"""What every `Store` does. A test class inherits this, and gives the fixture `case`."""

import pickle
from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy.stats import chisquare

from rllib_mabuffers.compat.columns import SCHEMA
from rllib_mabuffers.core import Query, Sample
from rllib_mabuffers.core.store import ITEMS

from ..helpers import assert_same

HELD = np.arange(3.0, 11)
DRAWS = 20_000


@dataclass
class Case:
    """A store with alpha 1 and eps 0. Each item's observation is its priority, one of `HELD`."""

    store: object
    """A function that gives the store."""
    query: Query
    key: object
    """The part that a sample has."""
    chances: np.ndarray = field(default_factory=lambda: HELD / HELD.sum())
    weights: np.ndarray = field(default_factory=lambda: HELD.min() / HELD)
    """With a beta of 1."""

    def sample(self, count, beta=1.0, seed=0):
        query = pickle.loads(pickle.dumps(self.query))
        return self.store().sample(np.random.default_rng(seed), count, beta, query)

    def observations(self, sample):
        return sample.parts[self.key].data["obs"].ravel()

    def total(self):
        return self.store().mass(self.query).total

    def updates(self, sample, errors):
        key = ITEMS if self.query.layout == "joint" else self.key
        return {key: sample.receipt(self.key).update(np.array(errors, float))}


class StoreContract:
    def test_mass_has_the_totals_of_the_items_held(self, case):
        mass = case.store().mass(case.query)
        assert (mass.items, mass.steps, mass.total, mass.least) == (8, 8, HELD.sum(), 3)

    def test_a_group_that_is_not_held_has_no_mass(self, case):
        assert case.store().mass(case.query._replace(groups=["other"])).items == 0

    def test_items_are_drawn_by_mass_and_weighted_to_match(self, case):
        sample = case.sample(DRAWS, beta=0.5)
        places = HELD.searchsorted(case.observations(sample))
        assert chisquare(np.bincount(places, minlength=8), case.chances * DRAWS).pvalue > 1e-3
        assert sample.weights == pytest.approx(case.weights[places] ** 0.5)
        assert len({*zip(sample.ids, places, strict=True)}) == len(set(sample.ids)) == 8

    def test_a_sample_may_be_empty(self, case):
        sample = case.sample(0)
        assert len(sample.ids) == len(sample.weights) == sample.counts(case.key).sum() == 0

    def test_a_sample_is_whole_and_shares_nothing_with_the_store(self, case):
        sample = case.sample(200)
        assert_same(pickle.loads(pickle.dumps(sample)), sample)
        sample.parts[case.key].data["obs"] = np.zeros_like(sample.parts[case.key].data["obs"])
        sample.parts[case.key].data["rewards"][:] = sample.ids[:] = -1
        again = case.sample(DRAWS)
        assert set(case.observations(again)) == set(HELD)
        assert again.ids.min() >= 0
        assert again.parts[case.key].data["rewards"].min() >= 0

    def test_samples_can_be_split_and_joined(self, case):
        sample, order = case.sample(20), np.random.default_rng(0).permutation(20)
        joined = Sample.join([sample.take(order[:7]), sample.take(order[7:])], SCHEMA)
        assert_same(joined.take(order.argsort())[:3], sample.take(np.arange(20))[:3])
        assert_same(case.observations(joined), case.observations(sample)[order])

    def test_an_update_takes_effect_when_it_is_committed(self, case):
        sample = case.sample(DRAWS)
        commit = case.store().stage_update(case.updates(sample, -2 * case.observations(sample)))
        assert case.total() == HELD.sum()
        commit()
        assert case.total() == pytest.approx(2 * HELD.sum())

    def test_one_wrong_error_or_id_refuses_the_whole_update(self, case):
        sample = case.sample(DRAWS)
        wrong_error = case.updates(sample, np.where(case.observations(sample) == 10, np.nan, 1))
        wrong_id = {key: (ids + 1000, np.ones(DRAWS)) for key, (ids, _) in wrong_error.items()}
        for updates, message in ((wrong_error, "finite"), (wrong_id, "ids below")):
            with pytest.raises(ValueError, match=message):
                case.store().stage_update(updates)()
        assert case.total() == HELD.sum()

    def test_errors_for_evicted_items_are_dropped(self, case):
        (key,) = case.updates(case.sample(1), [0])
        case.store().stage_update({key: (np.array([0]), np.array([99.0]))})()
        assert case.total() == HELD.sum()
