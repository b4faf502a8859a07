import numpy as np
import pytest
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

from rllib_mabuffers import MultiAgentReplayBuffer

from .helpers import P, held, multi, prioritized, steps

TWO_EPISODES = concat_samples([steps([1, 2, 3], eps_id=7), steps([4, 5, 6, 7, 8], eps_id=-2)])


def test_slices_stay_within_an_episode():
    buffer = prioritized(replay_sequence_length=4)
    buffer.add(TWO_EPISODES)
    assert held(buffer) == [[1, 2, 3], [4, 5, 6, 7], [8]]
    assert "seq_lens" not in buffer.sample(2)[P]


@pytest.mark.parametrize(
    ("columns", "items"),
    [
        ({"eps_id": [1, 1, 1, 1], "agent_index": [0, 0, 1, 1]}, [[1, 2], [3, 4]]),
        ({"eps_id": [1, 1, 1, 1], "t": [5, 0, 1, 0]}, [[1], [2, 3], [4]]),
        ({"eps_id": [1, 1, 1, 1], "t": [5, 6, 2, 3]}, [[1, 2], [3, 4]]),
        ({"eps_id": [1, 2, 2, 1]}, [[1], [2, 3], [4]]),
        ({"terminateds": [0, 1, 0, 0], "truncateds": [0, 0, 1, 0]}, [[1, 2], [3], [4]]),
        ({"t": [0, 1, 2, 3], "terminateds": [0, 1, 1, 1]}, [[1, 2, 3, 4]]),
        ({"eps_id": [1, 1, 1, 1], "terminateds": [0, 1, 1, 1]}, [[1, 2, 3, 4]]),
    ],
)
@pytest.mark.parametrize("unit", ["timesteps", "fragments"])
def test_where_runs_end(columns, items, unit):
    buffer = prioritized(replay_sequence_length=4, storage_unit=unit)
    buffer.add(SampleBatch({"obs": [1, 2, 3, 4], **columns}))
    assert held(buffer) == items


def test_sequences_are_zero_padded():
    buffer = prioritized(replay_sequence_length=4, storage_unit="sequences")
    buffer.add(TWO_EPISODES)
    assert held(buffer) == [[1, 2, 3, 0], [4, 5, 6, 7], [8, 0, 0, 0]]
    assert held(buffer, column="seq_lens") == [[3], [4], [1]]
    assert held(buffer, column="weights") == [[1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 0]]
    batch = buffer.sample(9)
    assert batch.count == len(batch[P]) == batch[P]["seq_lens"].sum()
    assert (batch[P].zero_padded, batch[P].max_seq_len) == (True, 4)


def test_uniform_sequences_have_weights_that_mask_the_padding():
    buffer = MultiAgentReplayBuffer(replay_sequence_length=3, storage_unit="sequences")
    buffer.add(steps([1, 2], infos=[{"a": 1}, {}]))
    batch = buffer.sample(1)[P]
    assert batch["weights"].tolist() == [1, 1, 0]
    assert batch["infos"].tolist() == [{"a": 1}, {}, {}]


@pytest.mark.parametrize(
    "states",
    [
        {"state_in_0": np.arange(10.0, 18.0)},
        {"state_in_0": [10.0, 15.0], "state_out_0": np.arange(11.0, 19.0), "seq_lens": [5, 3]},
    ],
)
@pytest.mark.parametrize(("zero", "expected"), [(False, [10, 10, 12, 14]), (True, [0, 0, 0, 0])])
def test_burn_in_and_recurrent_state(states, zero, expected):
    buffer = prioritized(
        storage_unit="sequences",
        replay_sequence_length=4,
        replay_burn_in=2,
        replay_zero_init_states=zero,
    )
    buffer.add(steps(range(1, 9), **states))
    assert held(buffer) == [[0, 0, 1, 2], [1, 2, 3, 4], [3, 4, 5, 6], [5, 6, 7, 8]]
    assert held(buffer, column="state_in_0") == [[state] for state in expected]
    assert held(buffer, column="weights")[0] == [0, 0, 1, 1]


def test_burn_in_never_reaches_into_the_episode_before():
    buffer = prioritized(storage_unit="sequences", replay_sequence_length=3, replay_burn_in=2)
    buffer.add(concat_samples([steps([1, 2]), steps([3, 4], eps_id=1)]))
    assert held(buffer) == [[0, 0, 1], [0, 1, 2], [0, 0, 3], [0, 3, 4]]


def test_a_state_that_cannot_be_known_is_reported():
    buffer = prioritized(
        storage_unit="sequences", replay_sequence_length=2, replay_zero_init_states=False
    )
    with pytest.warns(UserWarning, match="state_out"):
        buffer.add(steps([1, 2, 3, 4], seq_lens=[4], state_in_0=[7.0]))
    assert held(buffer, column="state_in_0") == [[7], [0]]


def test_incoming_sequences_are_kept_or_recut():
    batch = steps([1, 2, 3, 4, 5], seq_lens=[2, 3])
    options = {"storage_unit": "sequences", "replay_sequence_length": 3}
    kept, recut = prioritized(**options, replay_sequence_override=False), prioritized(**options)
    kept.add(batch)
    recut.add(batch)
    assert held(kept) == [[1, 2, 0], [3, 4, 5]]
    assert held(recut) == [[1, 2, 3], [4, 5, 0]]
    with pytest.raises(ValueError, match=r"default_policy.*seq_lens.*at most 3"):
        kept.add(steps([1, 2, 3, 4], seq_lens=[4]))


@pytest.mark.parametrize("padded", [False, True])
def test_timesteps_are_cut_at_incoming_sequences(padded):
    batch = steps([1, 2, 3, 4, 5], seq_lens=[2, 3], state_in_0=np.array([[7.0], [8.0]]))
    buffer = prioritized()
    buffer.add(batch.right_zero_pad(4) if padded else batch)
    assert held(buffer) == [[1, 2], [3, 4, 5]]
    assert held(buffer, column="seq_lens") == [[2], [3]]
    assert held(buffer, column="state_in_0") == [[[7]], [[8]]]


def test_a_fragment_keeps_its_sequences():
    buffer = prioritized(storage_unit="fragments")
    buffer.add(steps([1, 2, 3], seq_lens=[2, 1], state_in_0=[7.0, 8.0]))
    batch = buffer.sample(2)[P]
    assert batch["seq_lens"].tolist() == [2, 1, 2, 1]
    assert batch["state_in_0"].tolist() == [7, 8, 7, 8]


def test_fragments_that_stay_short_warn_once():
    buffer = prioritized(replay_sequence_length=4)
    with pytest.warns(UserWarning, match="rollout_fragment_length") as caught:  # noqa: PT031
        for t in range(30):
            buffer.add(steps([t], t=t))
    assert len(caught) == 1
    assert len(buffer) == 30


@pytest.mark.parametrize("unit", ["timesteps", "sequences"])
def test_min_sample_size_is_met_exactly(unit):
    buffer = prioritized(replay_sequence_length=4, min_sample_size=10, storage_unit=unit)
    buffer.add(multi(a=TWO_EPISODES, b=steps(range(4))))
    for _ in range(20):
        batch = buffer.sample(1)
        assert (batch["a"].count, batch["b"].count, batch.count) == (10, 10, 20)
    real = batch["b"]["weights"] > 0
    assert batch["b"]["obs"][real].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert buffer.sample(5)["b"].count == 20
    assert buffer.sample(0).count == 0


def test_whole_episodes_never_exceed_the_capacity():
    buffer = prioritized(20, storage_unit="episodes")
    for number, length in enumerate([2] * 10 + [9, 8, 7]):
        buffer.add(steps([number] * length, eps_id=number, end=True))
        assert sum(map(len, held(buffer))) <= 20
    assert held(buffer) == [[11] * 8, [12] * 7]


def test_episodes_are_joined_across_adds_agent_by_agent():
    buffer = prioritized(storage_unit="episodes")
    first = concat_samples([steps([1, 2]), steps([11, 12], agent=1)])
    buffer.add(first)
    first["obs"][:] = -1
    assert len(buffer) == 0
    assert buffer.sample(3).count == 0
    buffer.add(steps([5, 6], eps_id=9, t=4))
    buffer.add(steps([7], eps_id=9, t=6, end=True))
    state = buffer.get_state()
    buffer = prioritized(storage_unit="episodes")
    buffer.set_state(state)
    buffer.add(concat_samples([steps([13], t=2, agent=1, end=True), steps([3, 4], t=2, end=True)]))
    assert held(buffer) == [[11, 12, 13], [1, 2, 3, 4]]
    assert buffer.stats()[f"policy_{P}"]["dropped_episodes"] == 1


def test_an_episode_with_a_hole_is_dropped_but_one_that_takes_turns_is_not():
    buffer = prioritized(storage_unit="episodes")
    for episode, second in enumerate([2, 9]):
        buffer.add(steps([1], eps_id=episode, new_obs=[2.0]))
        buffer.add(steps([second], eps_id=episode, t=2, end=True, new_obs=[3.0]))
    assert held(buffer) == [[1, 2]]
    assert buffer.stats()[f"policy_{P}"]["dropped_episodes"] == 1


def test_an_abandoned_episode_is_given_up():
    buffer = prioritized(60_000, storage_unit="episodes")
    buffer.add(steps([1]))
    for episode in (1, 2):
        buffer.add(steps(np.zeros(60_000), eps_id=episode, end=True))
    assert buffer.stats()[f"policy_{P}"]["dropped_episodes"] == 1


@pytest.mark.parametrize("unit", ["episodes", "fragments", "timesteps"])
def test_an_item_longer_than_the_capacity_is_refused(unit):
    buffer = prioritized(4, storage_unit=unit, replay_sequence_length=5)
    with pytest.raises(ValueError, match=r"default_policy.*longer than the capacity"):
        buffer.add(steps(range(5), end=True))
    assert not buffer.replay_buffers


def test_a_bad_piece_is_refused_before_its_episode_ends():
    buffer = prioritized(storage_unit="episodes")
    buffer.add(steps([1]))
    with pytest.raises(ValueError, match=r"default_policy.*'obs'.*shape"):
        buffer.add(steps([[1, 2]], t=1))
    buffer.add(steps([2], t=1, end=True))
    assert held(buffer) == [[1, 2]]
