import itertools

import numpy as np
import pytest

from rllib_mabuffers import EnsembleReplayBuffer

from .helpers import add_steps, numbers, path


def masks_by_step(buffer, draws):
    batch = buffer.random_batch(draws)
    steps, firsts, inverse = np.unique(numbers(batch), return_index=True, return_inverse=True)
    assert np.array_equal(batch["masks"], batch["masks"][firsts][inverse])
    return dict(zip(steps.tolist(), batch["masks"][firsts].tolist(), strict=True))


def test_a_mask_never_changes():
    buffer, seen = EnsembleReplayBuffer(30, seed=0, num_ensemble=8), {}
    for start in range(0, 98, 7):
        buffer.add_path(path(start, start + 7))
        for step, mask in masks_by_step(buffer, 1000).items():
            assert seen.setdefault(step, mask) == mask
    assert len(seen) == 98
    assert len(set(map(tuple, seen.values()))) > 60


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.8])
def test_masks_have_the_right_distribution(probability):
    buffer = EnsembleReplayBuffer(40_000, seed=0, num_ensemble=3, mask_probability=probability)
    buffer.add_path(path(0, 40_000))
    masks = np.array(list(masks_by_step(buffer, 60_000).values()))
    counts = np.bincount((masks @ [4, 2, 1]).astype(int), minlength=8)
    ones = np.array([sum(bits) for bits in itertools.product([0, 1], repeat=3)])
    chances = probability**ones * (1 - probability) ** (3 - ones)
    chances[ones == 1] += chances[0] / 3
    expected = chances[1:] * len(masks)
    assert counts[0] == 0
    assert ((counts[1:] - expected) ** 2 / expected).sum() < 22.5  # 6 degrees, p = 0.001.


@pytest.mark.parametrize(("members", "probability", "ones"), [(4, 0, 1), (4, 1, 4), (1, "0.5", 1)])
def test_extreme_probabilities(members, probability, ones):
    buffer = EnsembleReplayBuffer(50, num_ensemble=members, mask_probability=probability)
    buffer.add_path(path(0, 50))
    masks = buffer.random_batch(200)["masks"]
    assert (masks.shape, masks.dtype) == ((200, members), np.float32)
    assert (masks.sum(1) == ones).all()


def test_given_masks_are_stored_as_they_are():
    buffer = EnsembleReplayBuffer(9, num_ensemble=2, mask_probability=1)
    add_steps(buffer, path(0, 2, masks=[[0, 0], [True, False]]))
    buffer.add_paths([path(2, 3), path(3, 5, masks=np.array([[0, 1], [2, 0.5]])), path(5, 6)])
    expected = [[0, 0], [1, 0], [1, 1], [0, 1], [2, 0.5], [1, 1]]
    assert masks_by_step(buffer, 500) == dict(enumerate(expected))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.ones((2, 2)), "'masks' has 2 steps, expected 3"),
        (np.ones((3, 4)), "'masks' has 4 values a step, expected 2"),
        ([[1, 1], [1, -1], [1, 1]], "'masks' must be finite and not negative, got -1"),
        (np.full((3, 2), np.nan), "'masks' must be finite"),
    ],
)
def test_bad_masks_are_refused(masks, message):
    buffer = EnsembleReplayBuffer(9, num_ensemble=2)
    before = buffer.get_state()
    with pytest.raises(ValueError, match=message):
        buffer.add_paths([path(0, 3), path(3, 6, masks=masks)])
    assert buffer.get_state() == before


@pytest.mark.parametrize(
    "bad", [{"num_ensemble": 0}, {"mask_probability": 1.5}, {"env_info_sizes": {"masks": 2}}]
)
def test_bad_options_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        EnsembleReplayBuffer(9, **{"num_ensemble": 2} | bad)
