import ale_py
import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

from rllib_mabuffers import StepReplay, load
from rllib_mabuffers.cli import inspection

from ..helpers import assert_same


def game(count, shape=(84, 84), dtype=np.uint8, seed=0):
    """Frames in which a few pixels move over a background, with a new background now and then."""
    rng, frames = np.random.default_rng(seed), []
    for t in range(count):
        if t % 50 == 0:
            background = rng.integers(255, size=shape)
        frames.append(background.astype(dtype))
        frames[-1].flat[rng.integers(background.size, size=rng.integers(1, 9))] = t % 255
    return np.array(frames)


def stacked(frames, axis, depth=4):
    window = np.maximum(np.arange(len(frames))[:, None] + np.arange(1 - depth, 1), 0)
    return np.moveaxis(frames[window], 1, 1 if axis == 0 else -1)


def play(replay, stacks):
    for t in range(len(stacks) - 1):
        replay.add(stacks[t], 0, 0.0, stacks[t + 1], t == len(stacks) - 2, False)
    return replay


def bytes_a_step(replay):
    return replay.stats()["est_size_bytes"] / len(replay)


@pytest.mark.parametrize(("axis", "shape"), [(0, (84, 84)), (-1, (84, 84)), (0, (42, 56, 3))])
def test_the_stacking_axis_is_found(axis, shape):
    stacks = stacked(game(301, shape), axis)
    replay = play(StepReplay(300, frame_stack=4), stacks)
    assert 7056 < bytes_a_step(replay) < 7300
    assert (next(replay.iter_episodes())["obs"] == stacks[:-1]).all()


@pytest.mark.parametrize(("depth", "dtype", "most"), [(4, np.uint8, 400), (None, np.float32, 1000)])
def test_a_game_takes_little_also_in_files_and_after_turning_over(depth, dtype, most, tmp_path):
    stacks = stacked(game(901, dtype=dtype), 0, depth or 1)
    replay = play(StepReplay(300, frame_stack=depth, compress=True, storage_dir=tmp_path), stacks)
    replay.save(tmp_path / "buffer")
    (policy,) = inspection.inspect(tmp_path / "buffer").summary["policies"].values()
    assert policy["bytes"] / 300 == pytest.approx(bytes_a_step(replay), rel=0.05)
    assert max(bytes_a_step(replay), (tmp_path / "buffer").stat().st_size / 300) < most
    loaded = (load(tmp_path / "buffer", compress=on, storage_dir=tmp_path) for on in (True, False))
    for own in (replay, *loaded):
        assert (next(own.iter_episodes())["new_obs"] == stacks[-300:]).all()


def test_rllibs_float_frames_of_a_real_game_take_little():
    gym.register_envs(ale_py)
    env = gym.make("ALE/Pong-v5", frameskip=1)
    env = wrap_atari_for_new_api_stack(env, framestack=4)
    env.action_space.seed(0)
    replay, seen = StepReplay(600, frame_stack=4, compress=True), [env.reset(seed=0)[0]]
    for _ in range(600):
        action = env.action_space.sample()
        new_obs, *outcome, _ = env.step(action)
        replay.add(seen[-1], action, outcome[0], new_obs, *outcome[1:])
        seen.append(new_obs)
    assert (new_obs.shape, new_obs.dtype) == ((64, 64, 4), np.float32)
    assert bytes_a_step(replay) < 2500
    assert next(replay.iter_episodes())["new_obs"].tobytes() == np.array(seen[1:]).tobytes()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    layout=st.sampled_from(
        [((40, 33), np.uint8, 0), ((5, 3), np.uint8, -1), ((30, 30), np.float32, 0)]
    ),
    capacities=st.lists(st.integers(1, 150), min_size=1, max_size=4),
    seed=st.integers(0, 9),
)
@pytest.mark.filterwarnings("ignore:.* saves little")
def test_any_input_comes_back_bit_for_bit_through_eviction_and_restores(layout, capacities, seed):
    (shape, dtype, axis), rng, states = layout, np.random.default_rng(seed), {}
    for turn, capacity in enumerate(capacities):
        frames = game(rng.integers(2, 160), shape, dtype, seed + turn % 2)
        bits = frames.view(np.uint8)  # Noise, which as floats includes NaNs of all kinds.
        bits[::7, : rng.integers(shape[0] + 1)] = rng.integers(256, size=bits.shape[2])
        options = {"frame_stack": 2, "compress": turn != 2}
        replays = {"plain": StepReplay(capacity), "ours": StepReplay(capacity, **options)}
        for name, replay in replays.items():
            if states.get(name):
                replay.set_state(states[name])
            states[name] = play(replay, stacked(frames, axis, 2)).get_state()
        assert_same(
            *(
                [[e[n].tobytes() for n in ("obs", "new_obs")] for e in own.iter_episodes()]
                for own in replays.values()
            )
        )


def test_noise_costs_next_to_nothing_more_and_is_named():
    stacks = stacked(np.random.default_rng(0).integers(256, size=(301, 84, 84), dtype=np.uint8), -1)
    with pytest.warns(UserWarning, match="compress saves little"):
        replay = play(StepReplay(300, frame_stack=4, compress=True), stacks)
    assert bytes_a_step(replay) == bytes_a_step(play(StepReplay(300, frame_stack=4), stacks))


def test_stacks_that_do_not_overlap_are_named():
    stacks = np.random.default_rng(0).integers(256, size=(301, 4, 8, 8), dtype=np.uint8)
    with pytest.warns(UserWarning, match="a step has 4.0 new frames.*their first axis"):
        play(StepReplay(300, frame_stack=4), stacks)


@pytest.mark.parametrize("entry", ["deltas", "records"])
def test_a_malformed_delta_is_refused(entry):
    replay = play(StepReplay(9, compress=True), game(9, (8, 8)))
    state = replay.get_state()
    node = state["frames"][0][entry]
    node["$array"] = b"\xff" * len(node["$array"])
    with pytest.raises(ValueError, match="malformed"):
        replay.set_state(state)
