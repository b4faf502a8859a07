import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch, concat_samples

from rllib_mabuffers import MultiAgentReplayBuffer, timeslices

from .helpers import distinct, held, multi, prioritized, steps


def layout(slices, column="t"):
    return [{p: b[column].tolist() for p, b in s.policy_batches.items()} for s in slices]


def test_partly_overlapping_policies():
    batch = multi(a=steps([1, 2], seq_lens=[2]), b=steps([3, 4], t=1, agent=1, seq_lens=[2]))
    slices = timeslices(batch, 1)
    assert layout(slices) == [{"a": [0]}, {"a": [1], "b": [1]}, {"b": [2]}]
    assert layout(slices, "seq_lens") == [{"a": [1]}, {"a": [1], "b": [1]}, {"b": [1]}]
    assert [piece.count for piece in slices] == [1, 1, 1]
    assert not np.shares_memory(slices[0]["a"]["obs"], batch["a"]["obs"])


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sets(st.integers(0, 6), min_size=1)), min_size=1),
    st.integers(1, 4),
)
def test_one_episode_is_sliced_as_rllib_slices_it(agents, k):
    parts = {}
    for agent, (policy, times) in enumerate(agents):
        part = steps([10 * agent + t for t in sorted(times)], agent=agent)
        part["t"] = np.array(sorted(times))
        parts.setdefault(policy, []).append(part)
    batch = MultiAgentBatch({p: concat_samples(b) for p, b in parts.items()}, 99)
    ours, theirs = timeslices(batch, k), batch.timeslices(k)
    assert layout(ours, "obs") == layout(theirs, "obs")
    assert [piece.count for piece in ours] == [piece.count for piece in theirs]


def test_episodes_keep_their_order_and_are_never_crossed():
    late = steps([1, 2, 3], eps_id=-5)
    batch = multi(a=late, b=concat_samples([steps([7], eps_id=9), steps([8], eps_id=-5, agent=1)]))
    assert layout(timeslices(batch, 2), "obs") == [{"b": [7]}, {"a": [1, 2], "b": [8]}, {"a": [3]}]


def test_a_reused_episode_id_is_a_new_episode():
    batch = concat_samples([steps([1, 2]), steps([3, 4])])
    assert layout(timeslices(multi(a=batch), 3), "obs") == [{"a": [1, 2]}, {"a": [3, 4]}]


def test_structure_and_dtypes_are_kept_and_the_oldest_steps_leave_first():
    buffer = MultiAgentReplayBuffer(3, replay_mode="lockstep")
    for episode in (5, -1):
        batch = steps([0, 0], eps_id=episode, rewards=np.array([0.1, 0.2]) + episode)
        batch["obs"] = {"x": np.ones((2, 3), np.uint8), "y": (np.ones(2, np.float16),)}
        buffer.add(MultiAgentBatch({"a": batch}, 77))
    sample = buffer.sample(4)
    assert sample.count == buffer.num_added == 4
    assert (sample["a"]["obs"]["x"].dtype, sample["a"]["obs"]["y"][0].dtype) == ("uint8", "float16")
    assert distinct(buffer, "a", "rewards") == [0.1 - 1, 0.2 - 1, 5.2]
    assert list(buffer.replay_buffers) == ["__all__"]


@pytest.mark.parametrize("column", ["t", "eps_id"])
def test_a_missing_coordinate_is_named(column):
    batch = steps([1])
    del batch[column]
    with pytest.raises(ValueError, match=f"policy 'a': column '{column}' is missing"):
        prioritized(replay_mode="lockstep").add(multi(a=batch))


def test_an_env_step_has_one_priority():
    buffer = prioritized(replay_mode="lockstep")
    buffer.add(multi(a=steps([1, 2], weights=[2, 4]), b=steps([3, 4], t=1, weights=[8, 12])))
    assert buffer.priorities("a").tolist() == buffer.priorities("__all__").tolist() == [2, 6, 12]
    sample = buffer.sample(200)
    for policy in "ab":
        batch = sample[policy]
        np.testing.assert_array_equal(batch["batch_indexes"], batch["t"])
        np.testing.assert_allclose(batch["weights"], 2 / buffer.priorities()[batch["t"]])
    both = [sample[policy]["t"] == 1 for policy in "ab"]
    assert both[0].sum() == both[1].sum() > 0


@pytest.mark.parametrize("together", [True, False])
def test_errors_of_all_policies_are_combined(together):
    buffer = prioritized(replay_mode="lockstep")
    buffer.add(multi(a=steps([1]), b=steps([2])))
    buffer.sample(1)
    updates = [{"a": ([0], [10.0])}, {"b": ([0], [-2.0])}]
    for update in [updates[0] | updates[1]] if together else updates:
        buffer.update_priorities(update)
    assert buffer.priorities() == pytest.approx([0.9 * 10 + 0.1 * 6])
    buffer.sample(1)
    buffer.update_priorities(updates[1])
    assert buffer.priorities().tolist() == [2]


def test_one_counter_evicts_for_all_policies():
    buffer = prioritized(4, replay_mode="lockstep")
    buffer.add(multi(a=steps([1, 2]), b=steps([3, 4])))
    buffer.add(multi(a=steps([5, 6, 7], t=2)))
    assert (distinct(buffer, "a"), distinct(buffer, "b")) == ([2, 5, 6, 7], [4])
    buffer.add(multi(a=steps([8], t=5)))
    assert list(buffer.sample(5).policy_batches) == ["a"]
    assert list(buffer.sample(0).policy_batches) == ["a", "b"]


def test_min_sample_size_counts_env_steps():
    buffer = prioritized(replay_mode="lockstep", replay_sequence_length=3, min_sample_size=4)
    pair = concat_samples([steps([1, 2, 3]), steps([4, 5, 6], agent=1)])
    buffer.add(multi(a=pair, b=steps([7, 8], t=1, agent=2)))
    sample = buffer.sample(1)
    assert sample.count == 4
    assert sample["a"]["obs"].tolist() == [1, 4, 2, 5, 3, 6, 1, 4]
    assert sample["b"]["obs"].tolist() == [7, 8]


def test_a_fragment_is_all_its_env_steps():
    buffer = prioritized(replay_mode="lockstep", storage_unit="fragments")
    buffer.add(multi(a=steps([1, 2, 3]), b=steps([4], t=3)))
    assert held(buffer, "a") == [[1, 2, 3]]
    assert buffer.sample(2).count == 8


def test_lockstep_cannot_sample_one_policy():
    buffer = prioritized(replay_mode="lockstep")
    buffer.add(SampleBatch({"eps_id": [0], "t": [0]}))
    with pytest.raises(ValueError, match="lockstep"):
        buffer.sample(1, policy_id="default_policy")


def test_errors_are_combined_across_a_later_sample():
    buffer = prioritized(replay_mode="lockstep")
    buffer.add(multi(a=steps([1]), b=steps([2])))
    buffer.update_priorities({"a": ([0], [10.0])})
    buffer.sample(1)
    buffer.update_priorities({"b": ([0], [2.0])})
    assert buffer.priorities() == pytest.approx([9.6])


def test_a_policy_that_is_wholly_evicted_takes_no_room_and_may_come_back(tmp_path):
    buffer = prioritized(500, replay_mode="lockstep", storage_dir=tmp_path)
    for policy in [*range(20), 0]:
        buffer.add(MultiAgentBatch({policy: steps(np.full((500, 100), policy))}, 500))
    buffer.update_priorities({7: ([7 * 500], [1.0])})
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [500 * 400]
    assert buffer.stats()["policy___all__"]["dropped_updates"] == 1
    assert not buffer.sample(9)[0]["obs"].any()
