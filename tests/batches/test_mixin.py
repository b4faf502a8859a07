import numpy as np
import pytest

from rllib_mabuffers import MultiAgentMixInReplayBuffer

from .helpers import P, multi, steps


@pytest.mark.parametrize("mode", ["independent", "lockstep"])
def test_every_policy_gets_fresh_rows_then_replayed_ones(mode):
    buffer = MultiAgentMixInReplayBuffer(replay_ratio=0.5, replay_mode=mode)
    buffer.add(multi(a=steps([1, 2, 3, 4]), b=steps([5, 6, 7, 8])))
    for first in (0, 2):
        sample = buffer.sample(4)
        for policy in "ab":
            assert sample[policy]["batch_indexes"][:2].tolist() == [first, first + 1]
            assert sample[policy]["weights"].tolist() == [1] * 4
    assert buffer.sample(4).count == 0


def test_pending_items_are_bounded_and_survive_a_state():
    buffer = MultiAgentMixInReplayBuffer(10, replay_ratio=0)
    for t in range(0, 800, 8):
        buffer.add(steps(range(t, t + 8), t=t))
    assert [batch["obs"][0] for batch in buffer.last_added_batches[P]] == list(range(790, 800))
    state = buffer.get_state()
    assert len(state["last_added_batches"][P]) == 10
    restored = MultiAgentMixInReplayBuffer(10, replay_ratio=0)
    restored.set_state(state)
    assert restored.sample(3)[P]["obs"].tolist() == [790, 791, 792]
    assert len(restored.last_added_batches[P]) == 7


@pytest.mark.parametrize("ratio", [0, 0.66])
def test_replay_fills_up_to_min_sample_size(ratio):
    buffer = MultiAgentMixInReplayBuffer(replay_ratio=ratio, min_sample_size=32)
    buffer.add(steps(range(5)))
    buffer.sample(1)
    buffer.add(steps([99]))
    batch = buffer.sample(1)[P]
    assert (batch.count, batch["obs"][0]) == (32, 99)
    assert buffer.sample(1).count == 32


def test_min_sample_size_loses_no_fresh_slice():
    buffer = MultiAgentMixInReplayBuffer(
        replay_ratio=0, min_sample_size=8, replay_sequence_length=4
    )
    buffer.add(steps(range(16)))
    assert [buffer.sample(1)[P]["obs"].tolist() for _ in "ab"] == [[*range(8)], [*range(8, 16)]]


def test_samples_that_stay_empty_warn():
    buffer = MultiAgentMixInReplayBuffer(replay_ratio=0.5)
    buffer.add(steps([1]))
    with pytest.warns(UserWarning, match="min_sample_size") as caught:
        counts = [buffer.sample(2).count for _ in range(9)]
    assert (counts, len(caught)) == ([2] + [0] * 8, 1)


def test_a_ratio_of_one_only_replays():
    buffer = MultiAgentMixInReplayBuffer(replay_ratio="1")
    buffer.add(steps([1]))
    assert np.array_equal([buffer.sample(3).count for _ in "abc"], [3, 3, 3])
    with pytest.raises(ValueError, match="replay_ratio must be a number from 0 to 1"):
        MultiAgentMixInReplayBuffer(replay_ratio=1.5)
