import numpy as np
import pytest
from ray.rllib.policy.sample_batch import MultiAgentBatch
from scipy import stats

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer, MultiAgentReplayBuffer

from .helpers import P, multi, prioritized, steps


def test_slices_with_given_weights_follow_updates_and_survive_a_state():
    buffer = MultiAgentPrioritizedReplayBuffer(15, replay_sequence_length=2, alpha=1, beta=1)
    for number in range(5):
        buffer.add(steps([0, 1], eps_id=number), weight=1.0)
        assert len(buffer) == number + 1
    assert buffer.replay_buffers[P]._next_idx == 5
    assert buffer.sample(3)[P]["weights"].tolist() == [1] * 6
    buffer.update_priorities({P: (np.array([0, 2, 3, 4]), np.full(4, 0.01))})
    restored = MultiAgentPrioritizedReplayBuffer(15, alpha=1, beta=1)
    restored.set_state(buffer.get_state())
    for each in (buffer, restored):
        assert 1900 < each.sample(1000)[P]["batch_indexes"].sum() < 2200


def test_each_row_has_its_own_weight():
    buffer = prioritized()
    buffer.add(steps([0, 0, 0], weights=[1, 5, 9]))
    assert buffer.priorities(P).tolist() == [1, 5, 9]


@pytest.mark.parametrize("unit", ["timesteps", "sequences"])
def test_a_slice_has_the_mean_of_its_weights_policy_by_policy(unit):
    buffer = prioritized(replay_sequence_length=2, storage_unit=unit)
    a, b = steps(range(4), weights=[1, 3, 5, 7]), steps(range(5), weights=[2, 2, 8, 8, 3])
    buffer.add(multi(a=a, b=b))
    assert buffer.priorities("a").tolist() == [2, 6]
    assert buffer.priorities("b").tolist() == [2, 8, 3]


def test_where_a_new_priority_comes_from():
    buffer = prioritized(eps=0.5)
    buffer.add(steps([0, 0], weights=[70, 0]))
    buffer.add(steps([0]))
    buffer.update_priorities({P: ([0], [-49.5])})
    buffer.add(steps([0, 0], weights=[1, 1]))
    buffer.add(steps([0], weights=[3]), weight=2)
    buffer.add(steps([0]), weight={P: 0})
    assert buffer.priorities(P).tolist() == [50, 0.5, 1, 50, 50, 2, 0.5]


def test_updates_for_evicted_items_are_dropped_and_counted():
    buffer = prioritized(2)
    buffer.add(steps([1, 2]))
    ids = buffer.sample(5)[P]["batch_indexes"]
    buffer.add(steps([3, 4], weights=[6, 7]))
    buffer.update_priorities({P: (ids, np.full(5, 99.0))})
    assert buffer.priorities(P).tolist() == [6, 7]
    assert buffer.stats()[f"policy_{P}"]["dropped_updates"] == 5


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (([0, 1], [2, np.nan]), "finite"),
        (([0, 1], [2, -np.inf]), "finite"),
        (([0, 2], [2, 2]), "below 2"),
        (([-1], [2]), "below 2"),
        (([0.5], [2]), "whole numbers"),
        (([0, 1], [2]), "1 errors for 2"),
        (([0], ["much"]), "expected arrays"),
        (None, "expected .batch_indexes"),
    ],
)
def test_a_bad_update_changes_nothing_for_any_policy(update, message):
    buffer = prioritized()
    buffer.add(multi(a=steps([1, 2]), b=steps([3, 4])))
    before = buffer.get_state()
    with pytest.raises(ValueError, match=f"policy 'b'.*{message}"):
        buffer.update_priorities({"a": ([0], [5.0]), "b": update})
    assert buffer.get_state() == before


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_bad_weights_are_refused(bad):
    buffer = prioritized()
    with pytest.raises(ValueError, match=r"default_policy.*weight must be finite"):
        buffer.add(steps([1]), weight=bad)
    with pytest.raises(ValueError, match=r"default_policy.*'weights' must be finite"):
        buffer.add(steps([1, 2], weights=[2, bad]))
    assert len(buffer) == buffer.num_added == 0


@pytest.mark.parametrize("shape", [(8,), (2, 4)])
def test_errors_on_padding_and_burn_in_are_ignored(shape):
    buffer = prioritized(storage_unit="sequences", replay_sequence_length=4, replay_burn_in=1)
    buffer.add(steps([1, 2, 3, 4]))
    errors = np.array([99, 1, 2, 6, 99, 5, np.nan, 99]).reshape(shape)
    buffer.update_priorities({P: (np.repeat([0, 1], 4), errors)})
    assert buffer.priorities(P) == pytest.approx([0.9 * 6 + 0.1 * 3, 5])
    buffer.update_priorities({P: ([1, 0], [7, 8])})
    assert buffer.priorities(P).tolist() == [8, 7]


def test_errors_past_a_cut_off_sequence_are_ignored():
    buffer = prioritized(storage_unit="sequences", replay_sequence_length=4, min_sample_size=6)
    buffer.add(steps([1, 2, 3, 4]))
    ids = buffer.sample(1)[P]["batch_indexes"]
    buffer.sample(2)
    buffer.update_priorities({P: (ids, [2, 2, 2, 2, 2, 2, 99, 99])})
    assert buffer.priorities(P).tolist() == [2]


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
@pytest.mark.parametrize("capacity", [7, 64, 601])
def test_draws_follow_the_priorities(alpha, capacity):
    """Over many seeds, a right sampler's chi-square p-values are uniform."""
    priorities = np.random.default_rng(99).uniform(0.2, 5, capacity)
    shares = priorities**alpha / (priorities**alpha).sum()
    p_values = []
    for seed in range(30):
        buffer = prioritized(capacity, alpha=alpha, beta=0.4, seed=seed)
        buffer.add(steps(np.zeros(capacity + 5)))
        buffer.update_priorities({P: (np.arange(5, capacity + 5), priorities)})
        batch = buffer.sample(100_000)[P]
        drawn = batch["batch_indexes"] - 5
        counts = np.bincount(drawn, minlength=capacity)
        p_values.append(stats.chisquare(counts, shares * len(drawn)).pvalue)
    assert stats.kstest(p_values, "uniform").pvalue > 0.001
    expected = (priorities[drawn] / priorities.min()) ** (-alpha * 0.4)
    np.testing.assert_allclose(batch["weights"], expected)


def test_uniform_draws_are_even_and_independent():
    buffer = MultiAgentReplayBuffer(12, seed=0)
    buffer.add(steps(range(20)))
    drawn = buffer.sample(100_000)[P]["obs"].astype(int) - 8
    assert stats.chisquare(np.bincount(drawn[::2] * 12 + drawn[1::2])).pvalue > 0.001


@pytest.mark.parametrize("added", range(3, 14))
def test_an_add_that_overflows_the_capacity_leaves_no_earlier_item(added):
    buffer = prioritized(4, replay_sequence_length=2)
    buffer.add(steps([-1, -1, -1, -1]))
    buffer.add(steps(range(2 * added)))
    assert set(buffer.sample(100)[P]["batch_indexes"]) == {added, added + 1}


def test_extreme_priorities_leave_no_trace():
    buffer = prioritized(alpha=2)
    buffer.add(steps([0, 1, 2]))
    with pytest.warns(UserWarning, match="past the limit"):
        buffer.update_priorities({P: ([0, 1, 2], [1e300, 0, 1e300])})
    assert np.isfinite(buffer.sample(50)[P]["weights"]).all()
    buffer.update_priorities({P: ([0, 1, 2], [1e-6, 1e-6, 1e-6])})
    assert np.bincount(buffer.sample(3000)[P]["batch_indexes"]).min() > 900


def test_beta_follows_its_schedule_unless_it_is_given():
    buffer = prioritized(beta=[[0, 0], ["4", 1]])
    buffer.add(steps([0, 1], weights=[1, 4]))
    assert buffer.sample(50, beta=None)[P]["weights"].min() == 0.5
    assert buffer.sample(50, beta=1)[P]["weights"].min() == 0.25
    buffer.add(steps([0, 1, 2], weights=[2, 2, 2]))
    assert buffer.sample(50)[P]["weights"].min() == 0.25


def test_a_policys_own_table_anneals_beta_by_env_steps():
    buffer = prioritized(beta=[[0, 0], [12, 1]])
    buffer.add(MultiAgentBatch({P: steps(range(9), weights=[1, 4, 4] * 3)}, 3))
    for batch in (buffer.sample(99)[P], buffer.replay_buffers[P].sample(99)):
        assert batch["weights"].min() == pytest.approx(4**-0.25)
