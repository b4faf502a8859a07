"""How often steps and episodes are drawn, and what an update sets."""

import pickle

import numpy as np
import pytest
from scipy.stats import chisquare

from rllib_mabuffers import StepReplay

DRAWS = 40_000


def filled(lengths, weights=None, capacity=99, **options):
    """Each step's observation is its id, plus 1."""
    replay, step = StepReplay(capacity, **{"alpha": 1, "eps": 0, "seed": 0} | options), 0
    for length in lengths:
        for t in range(length):
            weight = None if weights is None else weights[step]
            replay.add(step + 1, 0, 0, step + 2, t == length - 1, False, weight=weight)
            step += 1
    return replay


def assert_drawn_as(ids, expected):
    counts, wanted = np.bincount(ids, minlength=len(expected)), np.asarray(expected) > 0
    shares = np.asarray(expected)[wanted] / np.sum(expected)
    assert not counts[~wanted].any()
    assert chisquare(counts[wanted], shares * len(ids)).pvalue > 1e-3


@pytest.mark.parametrize("method", ["sample", "sample_joint", "sample_sequences"])
def test_steps_are_drawn_by_priority(method):
    priorities = np.arange(1.0, 10)
    batch = getattr(filled([2, 7], priorities, alpha=0.5), method)(DRAWS, 3, beta=1)
    assert_drawn_as(batch["batch_indexes"], priorities**0.5)
    assert batch["weights"] == pytest.approx(priorities[batch["batch_indexes"]] ** -0.5)


def test_every_step_gets_a_loss_at_least_half_as_often_as_any_other():
    length, batch = 4, filled([12]).sample_sequences(DRAWS, 4, burn_in=3)
    steps = batch["obs"][:, :-1][batch["loss_mask"]] - 1
    distances = abs(np.arange(12) - np.arange(12)[:, None])
    expected = (length - distances).clip(0).sum(axis=1) / length / 12 * DRAWS
    counts = np.bincount(steps)
    assert counts == pytest.approx(expected, rel=0.04)
    assert counts.min() >= counts.max() / 2
    first = batch["obs"][np.arange(DRAWS), batch["loss_mask"].argmax(axis=1)] - 1
    inner = (batch["batch_indexes"] >= 3) & (batch["batch_indexes"] < 9)
    assert_drawn_as((batch["batch_indexes"] - first)[inner], np.ones(4))


def test_episodes_are_drawn_by_their_steps_mean_priority():
    replay = filled([2, 1, 3, 2], [9, 9, 4, 1, 1, 1, 2, 16], capacity=7, alpha=0.5)
    replay.add(0, 0, 0, 0, False, False)
    batch = replay.sample_sequences(DRAWS, beta=1)
    assert_drawn_as(batch["batch_indexes"], [0, 0, 2, 1, 0, 0, 3])
    assert batch["weights"] == pytest.approx(
        1 / np.array([0, 0, 2, 1, 0, 0, 3])[batch["batch_indexes"]]
    )
    replay.update_priorities([4], [46])  # One step of an episode.
    assert_drawn_as(replay.sample_sequences(DRAWS)["batch_indexes"], [0, 0, 2, 4, 0, 0, 3])
    assert_drawn_as(
        filled([1, 5], alpha=0, eps=1e-6).sample_sequences(DRAWS)["batch_indexes"], [1, 1]
    )


def test_an_episodes_update_sets_all_its_steps_and_ignores_padding():
    replay = filled([2, 3])
    batch = replay.sample_sequences(9)
    errors = np.where(batch["loss_mask"], batch["obs"][:, :-1], np.nan)
    replay = pickle.loads(pickle.dumps(replay))
    replay.update_priorities(batch["batch_indexes"], errors)
    assert replay.priorities() == pytest.approx([1.95] * 2 + [4.9] * 3)
    replay.update_priorities([2], [7])  # A part of the sample.
    assert replay.priorities() == pytest.approx([1.95] * 2 + [7] * 3)
    assert_drawn_as(replay.sample_sequences(DRAWS)["batch_indexes"], [1.95, 0, 7])
    steps = replay.sample(99)["batch_indexes"]
    replay.update_priorities(steps[steps == 2][:1], [1])
    assert replay.priorities()[2:].tolist() == [1, 7, 7]


def test_a_windows_update_sets_its_steps_with_a_loss_also_after_later_samples():
    replay = filled([9])
    batches = [replay.sample_sequences(1, 2, burn_in=2) for _ in range(5)]
    (step,), mask = batches[0]["batch_indexes"], batches[0]["loss_mask"]
    replay.update_priorities([step], np.where(mask, 5, 1e9)[..., None].repeat(2, axis=2))
    with_loss = batches[0]["obs"][:, :-1][mask] - 1
    assert step in with_loss
    assert replay.priorities().tolist() == [5 if n in with_loss else 1 for n in range(9)]
    before = replay.get_state()
    for errors, message in [(np.ones((1, 3)), "fit none"), (np.where(mask, np.nan, 0), "finite")]:
        with pytest.raises(ValueError, match=message):
            replay.update_priorities([step], errors)
    assert replay.get_state() == before


def test_an_update_for_an_episode_that_has_lost_its_start_sets_the_rest():
    replay = filled([3], capacity=4)
    ids = replay.sample_sequences(1)["batch_indexes"]
    for step in range(2):
        replay.add(step, 0, 0, step + 1, False, False)
    replay.update_priorities(ids, [5])
    assert (replay.priorities().tolist(), replay.stats()["dropped_updates"]) == ([5, 5, 1, 1], 1)


def test_wrong_windows_are_refused_by_name():
    for arguments, message in [
        ((None, 2), "burn_in needs"),
        ((0,), "length"),
        ((10**7,), "length"),
    ]:
        with pytest.raises(ValueError, match=message):
            filled([2]).sample_sequences(1, *arguments)
    with pytest.raises(ValueError, match="unknown agents"):
        filled([2]).sample_joint(1, agents=["a"])


def test_errors_on_an_agent_that_is_not_alive_are_ignored():
    replay = StepReplay(9, agents=["a", "b"], alpha=1, eps=0)
    replay.add({"a": 0}, {"a": 0}, {"a": 0}, {"a": 1}, True, False)
    replay.add({"b": 0}, {"b": 0}, {"b": 0}, {"b": 1}, True, False)
    for scale, sample in enumerate((replay.sample_joint, replay.sample_sequences), 2):
        batch = sample(30)
        replay.set_state(replay.get_state())
        replay.update_priorities(batch["batch_indexes"], np.where(batch["alive"], scale, np.nan))
        assert replay.priorities().tolist() == [scale, scale]
