import re

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

import rllib_mabuffers
from rllib_mabuffers import MultiAgentEpisodeReplayBuffer, MultiAgentReplayBuffer
from rllib_mabuffers.core.columns import frame_index, frames

from ..batches.helpers import P, multi, steps
from ..episodes.helpers import chunk
from ..helpers import assert_same


def stacks(count, depth=4, shape=(16, 16, 1), dtype=np.uint8, seed=0):
    """An episode's stacked observations, starting from a repeated first frame."""
    images = np.random.default_rng(seed).integers(255, size=(count, *shape)).astype(dtype)
    window = np.maximum(np.arange(count)[:, None] + np.arange(1 - depth, 1), 0)
    return np.concatenate([images[window[:, i]] for i in range(depth)], axis=-1)


def bytes_per_row(buffer):
    figures = buffer.stats()[f"policy_{P}"]
    return figures["est_size_bytes"] / figures["num_entries"]


@settings(max_examples=25)
@given(
    layout=st.sampled_from([(4, (5, 3, 1), np.uint8), (2, (3, 3), np.float32)]),
    mode=st.sampled_from(["independent", "lockstep"]),
    capacity=st.integers(1, 90),
    adds=st.lists(st.tuples(st.integers(1, 60), st.integers(0, 3), st.booleans()), max_size=12),
)
def test_any_input_comes_back_as_it_does_without(layout, mode, capacity, adds):
    options = {"capacity": capacity, "replay_mode": mode, "seed": 0}
    plain, stacked = (MultiAgentReplayBuffer(frame_stack=k, **options) for k in (None, layout[0]))
    for count, seed, restore in adds:
        obs = stacks(count + 3, *layout, seed)
        new_obs = obs[3:] if seed else np.random.default_rng(count).permuted(obs[3:], axis=1)
        batch = steps(np.zeros(count))
        batch.update(obs={"image": obs[:-3], "score": np.arange(count)}, new_obs=new_obs)
        for buffer in (plain, stacked):
            buffer.add(multi(a=batch, b=batch[:1]))
            if restore:
                buffer.set_state(buffer.get_state())
        assert_same(stacked.sample(40), plain.sample(40))


def test_interleaved_envs_with_n_step_take_one_frame_a_row_for_good():
    buffer, envs = MultiAgentReplayBuffer(600, frame_stack=4), [stacks(903, seed=s) for s in (1, 2)]
    for t in range(900):
        for obs in envs:
            buffer.add(SampleBatch({"obs": obs[t : t + 1], "new_obs": obs[t + 3 : t + 4]}))
    assert 256 < bytes_per_row(buffer) < 256 + 80
    assert len(buffer.get_state()["frames"][0]["$array"]) < 620 * 256


def test_episode_buffers_share_frames_too(tmp_path):
    obs = stacks(201)
    plain, stacked = (MultiAgentEpisodeReplayBuffer(150, frame_stack=k, seed=0) for k in (None, 4))
    for t in range(0, 200, 5):
        for buffer in (plain, stacked):
            buffer.add(chunk(t, t + 5, observations=list(obs[t : t + 6])))
    stacked.save(tmp_path / "stacked")
    stacked = rllib_mabuffers.load(tmp_path / "stacked")
    assert_same(stacked.sample_batch(500, n_step=3), plain.sample_batch(500, n_step=3))
    assert bytes_per_row(stacked) < bytes_per_row(plain) - 700


def test_states_move_between_buffers_with_and_without_it():
    obs, (plain, stacked) = stacks(50), (MultiAgentReplayBuffer(frame_stack=k) for k in (None, 4))
    plain.add(SampleBatch({"obs": obs}))
    stacked.set_state(plain.get_state())
    assert bytes_per_row(stacked) < 320
    smaller = MultiAgentReplayBuffer(1)
    smaller.set_state(stacked.get_state())
    assert_same(smaller.sample(1)[P]["obs"], obs[-1:])


def test_a_stack_that_needs_a_wider_dtype_is_kept_whole():
    buffer, obs = MultiAgentReplayBuffer(frame_stack=4), stacks(1)
    buffer.add(SampleBatch({"obs": obs}))
    buffer.add(SampleBatch({"obs": obs + np.float32(0.5)}))
    assert set((buffer.sample(50)[P]["obs"] - obs).ravel()) == {0, 0.5}


def saved_frame_bytes(buffer):
    """The bytes of the frames in a state, for each size of frame."""
    return [len(frames["$array"]) for frames in buffer.get_state()["frames"]]


@pytest.mark.parametrize("nest", [lambda obs: obs, lambda obs: {"image": obs}], ids=["box", "dict"])
@pytest.mark.parametrize("mode", ["independent", "lockstep"])
@pytest.mark.parametrize("compress", [False, True])
def test_widening_frees_the_narrow_frames(nest, mode, compress, tmp_path):
    options = {"frame_stack": 4, "compress": compress, "replay_mode": mode}
    buffer = MultiAgentReplayBuffer(200, storage_dir=tmp_path, **options)
    narrow, wide = stacks(101), stacks(2, dtype=np.int16, seed=1) + 300
    for obs in (narrow, wide):
        files = set(tmp_path.iterdir())
        batch = steps(np.zeros(len(obs) - 1), eps_id=len(obs))
        batch.update(obs=nest(obs[:-1]), new_obs=nest(obs[1:]))
        buffer.add(batch)
    assert saved_frame_bytes(buffer) == [103 * 512]
    assert files
    assert not files & set(tmp_path.iterdir())
    rows = buffer.sample(500)[P]
    later = rows["t"] > 0
    obs = rows["obs"]["image"] if isinstance(rows["obs"], dict) else rows["obs"]
    assert_same(obs[later], narrow[rows["t"][later]].astype(np.int16))


def test_frames_that_become_objects_are_freed():
    buffer, ragged = MultiAgentReplayBuffer(frame_stack=4), np.empty(2, object)
    ragged[:] = [np.zeros(1), np.zeros(2)]
    buffer.add(SampleBatch({"obs": stacks(9)}))
    buffer.add(SampleBatch({"obs": ragged}))
    assert saved_frame_bytes(buffer) == []


def test_widening_one_policy_leaves_the_frames_that_another_shares():
    buffer, obs = MultiAgentReplayBuffer(frame_stack=4), stacks(9)
    buffer.add(multi(**{policy: SampleBatch(obs=obs, t=range(9)) for policy in "ab"}))
    buffer.add(multi(a=SampleBatch(obs=obs[:1] + np.float32(0.5), t=[0])))
    buffer.add(multi(c=SampleBatch(obs=stacks(9, seed=1), t=range(9))))
    rows = buffer.sample(50)["b"]
    assert_same(rows["obs"], obs[rows["t"]])


def test_a_refused_add_leaves_no_wider_frames_behind():
    buffer, obs = MultiAgentReplayBuffer(frame_stack=4), stacks(9)
    buffer.add(SampleBatch(obs=obs, rewards=np.zeros(9)))
    before, wide = buffer.get_state(), obs + np.float32(0.5)
    with pytest.raises(ValueError, match="rewards"):
        buffer.add(SampleBatch(obs=wide, new_obs=wide, rewards=np.zeros((9, 2))))
    assert buffer.get_state() == before


def test_observations_that_are_no_stacks_warn():
    buffer = MultiAgentReplayBuffer(frame_stack=3)
    with pytest.warns(UserWarning, match="frame_stack=3 saves nothing"):
        buffer.add(SampleBatch({"obs": stacks(1)}))
    assert_same(buffer.sample(1)[P]["obs"], stacks(1))


def test_saved_frames_and_saved_arrays_of_the_same_size_load_side_by_side():
    obs, states = stacks(9), []
    for policy, depth in (("a", 4), ("b", None)):
        buffer = MultiAgentReplayBuffer(frame_stack=depth)
        buffer.add(MultiAgentBatch({policy: SampleBatch({"obs": obs, "t": range(9)})}, 9))
        states.append(buffer.get_state())
    buffer = MultiAgentReplayBuffer(frame_stack=4)
    buffer.set_state(states[0] | {"policies": states[0]["policies"] + states[1]["policies"]})
    for rows in buffer.sample(50).policy_batches.values():
        assert_same(rows["obs"], obs[rows["t"]])


def test_channel_last_frames_are_interleaved_with_vector_instructions():
    """A byte at a time, sampling takes several times as long. Cached code cannot be inspected."""
    join = numba.njit(frames._kernels(4, 1)[1].py_func, error_model="numpy")
    join(np.zeros(1, frame_index.ENTRY), np.zeros((0, 4), np.int32), 1, np.zeros((0, 8), np.uint8))
    assert re.search(r"shufflevector <\d+ x i8>", *join.inspect_llvm().values())
