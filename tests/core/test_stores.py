"""The contract of a `Store`, for those in one process. The shards' tests have the fourth kind."""

import collections

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from rllib_mabuffers.compat.columns import SCHEMA
from rllib_mabuffers.core import Mixture, Query, backend_of

from ..batches import helpers as batches
from ..episodes import helpers as episodes
from .contract import HELD, Case, StoreContract

P = batches.P
JOINT = Query(layout="joint", teams=[(P, [None])], columns=())


def table(values):
    """It has had two more items, which are evicted."""
    buffer = batches.prioritized(len(values))
    for block in ([1.0, 2.0], values):
        buffer.add(batches.steps(block, rewards=block, weights=block))
    return backend_of(buffer).stores[P].table


def trajectories(values, replay_mode="synchronized"):
    buffer = episodes.prioritized(len(values), replay_mode=replay_mode)
    for value in (1, 2, *values):
        buffer.add(episodes.chunk(0, 1, str(value), base=value, end="terminated"), weight=value)
    return backend_of(buffer).trajectories


def halves(make, share=None):
    return Mixture([make(HELD[:4]), make(HELD[4:])], SCHEMA, share and (lambda: share))


BY_SHARE = {
    "chances": np.append(0.75 * HELD[:4] / HELD[:4].sum(), 0.25 * HELD[4:] / HELD[4:].sum()),
    "weights": np.append(HELD[0] / HELD[:4], HELD[4] / HELD[4:]),
}
STORES = {
    "table": (lambda: table(HELD), Query(), {}),
    "trajectories by env step": (lambda: trajectories(HELD), Query(), {}),
    "trajectories by row": (
        lambda: trajectories(HELD, "independent"),
        Query([P], layout="rows"),
        {},
    ),
    "joint trajectories": (lambda: trajectories(HELD), JOINT, {}),
    "tables by mass": (lambda: halves(table), Query(), {}),
    "trajectories by mass": (lambda: halves(trajectories), JOINT, {}),
    "trajectories by share": (lambda: halves(trajectories, 0.25), Query(), BY_SHARE),
}


class TestStores(StoreContract):
    @pytest.fixture(params=STORES)
    def case(self, request):
        make, query, expected = STORES[request.param]
        store = make()
        return Case(lambda: store, query, P, **expected)


@pytest.mark.parametrize("query", [Query(), JOINT], ids=["steps", "joint"])
def test_a_mixture_by_mass_pads_sequences_and_routes_their_errors(query):
    buffers = [episodes.prioritized(9, replay_mode="synchronized") for _ in range(2)]
    for buffer, length in zip(buffers, (2, 4), strict=True):
        buffer.add(episodes.chunk(0, length, base=10 * length, end="terminated"))
    mixture = Mixture([backend_of(buffer).trajectories for buffer in buffers], SCHEMA)
    query = query._replace(window="sequence", length=5)
    sample = mixture.sample(np.random.default_rng(0), 200, 1.0, query)
    receipt, seen = (
        sample.receipt(P),
        sample.parts[P].data["obs"].reshape(-1, 6 if query.teams else 5),
    )
    counted = receipt.step_ids >= 0
    assert set(seen[:, :-1][counted]) == {20, 21, 40, 41, 42, 43}
    mixture.stage_update(
        {P: receipt.update(np.where(counted, seen[:, :-1] // np.float64(10), np.nan))}
    )()
    assert [buffer.priorities().tolist() for buffer in buffers] == [[2] * 2, [4] * 4]


SEQUENCE = Query(window="sequence", length=4, burn_in=1)
SMALL_SAMPLES = {
    "sequences from the draw": SEQUENCE._replace(groups=["m0"], layout="rows"),
    "even sequences": SEQUENCE._replace(groups=["m0"], layout="rows", placement="even"),
    "a module that few steps have": Query(["m1"]),
    "its sequences": SEQUENCE._replace(groups=["m1"]),
}


@pytest.mark.parametrize("rare", [False, True], ids=["rejecting", "listing"])
@pytest.mark.parametrize("name", SMALL_SAMPLES)
def test_small_samples_from_uneven_stores_are_those_of_one_store(name, rare):
    """A store that made up for its misses, or rounded its share up, would be drawn too often."""
    query, rng = SMALL_SAMPLES[name], np.random.default_rng(0)
    whole, *parts = (episodes.prioritized(500, replay_mode="synchronized") for _ in range(3))
    lives = [(0, [6, 6], 1), (1, [2, 2], 2), (1, [5, 3], 1), *[(1, [1], 9 if rare else 0.1)] * 90]
    for n, (part, own, weight) in enumerate(lives):
        for buffer in (whole, parts[part]):
            buffer.add(episodes.team(own, base=1000 * n), weight=weight)
    stores = [backend_of(buffer).trajectories for buffer in parts]

    def drawn(store):
        samples = [store.sample(rng, 6, 1.0, query).parts.get(query.groups[0]) for _ in range(300)]
        seen = (part.data["obs"] for part in samples if part)
        return collections.Counter(np.ravel(own)[0] // 1000 for rows in seen for own in rows)

    one, many = drawn(backend_of(whole).trajectories), drawn(Mixture(stores, SCHEMA))
    assert many.total() == pytest.approx(one.total(), rel=0.1)
    counts = [[own[0], own[1], own.total() - own[0] - own[1]] for own in (one, many)]
    assert chi2_contingency(counts)[1] > 1e-3
