import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rllib_mabuffers import EnsembleReplayBuffer, PathReplayBuffer, load

from ..helpers import assert_same
from .helpers import KEYS, add_steps, both, held, numbers, path

SIZES = {"speed": 1, "place": 2}


@both
@settings(max_examples=40)
@given(capacity=st.integers(1, 12), lengths=st.lists(st.integers(0, 20), min_size=1, max_size=5))
def test_paths_equal_their_steps_across_wrap_around(make, capacity, lengths):
    by_step, by_path, at_once = (make(capacity, env_info_sizes=SIZES, seed=0) for _ in range(3))
    ends = np.cumsum(lengths).tolist()
    paths = [path(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    for steps, end in zip(paths, ends, strict=True):
        add_steps(by_step, steps)
        by_path.add_path(steps)
        assert by_path.get_state() == by_step.get_state()
        assert by_path.num_steps_can_sample() == min(end, capacity)
    at_once.add_paths(iter(paths))
    assert at_once.get_state() == by_step.get_state()
    if ends[-1]:
        assert_same(by_path.random_batch(16), by_step.random_batch(16))
        assert held(by_path) == list(range(ends[-1]))[-capacity:]


def test_batch_has_rlkits_keys_and_shapes():
    buffer = PathReplayBuffer(10, 2, 1, SIZES)
    buffer.add_path(path(0, 5))
    batch = buffer.random_batch(7)
    assert {key: (values.shape, values.dtype.name) for key, values in batch.items()} == {
        "observations": ((7, 2), "float32"),
        "actions": ((7, 1), "float64"),
        "rewards": ((7, 1), "float64"),
        "next_observations": ((7, 2), "float32"),
        "terminals": ((7, 1), "uint8"),
        "speed": ((7, 1), "float64"),
        "place": ((7, 2), "float64"),
    }
    assert np.array_equal(batch["speed"], 2 * batch["rewards"])
    assert np.array_equal(batch["place"], batch["rewards"] + [0, 1])


def test_draws_are_uniform():
    buffer = PathReplayBuffer(20, seed=0)
    buffer.add_paths([path(0, 15), path(15, 27)])
    counts = np.bincount(numbers(buffer.random_batch(40_000)) - 7)
    assert len(counts) == 20
    assert ((counts - 2000) ** 2 / 2000).sum() < 43.8  # Chi-square, 19 degrees, p = 0.001.


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("flag", [bool, int, float])
def test_rewards_and_terminals_in_any_form(shape, as_list, flag):
    steps, buffer, expected = path(0, 6), PathReplayBuffer(9, seed=0), PathReplayBuffer(9, seed=0)
    expected.add_path(steps)
    for key, dtype in (("rewards", int), ("terminals", flag)):
        values = steps[key].astype(dtype).reshape(shape)
        steps[key] = values.tolist() if as_list else values
    buffer.add_path({key: steps[key] for key in KEYS})
    assert buffer.get_state() == expected.get_state()


@pytest.mark.parametrize(("dim", "shape"), [(None, (4, 3, 2)), (6, (4, 6))])
def test_images_are_flattened_only_if_a_dimension_is_given(dim, shape):
    buffer, image = PathReplayBuffer(5, dim), np.arange(6, dtype=np.uint8).reshape(3, 2)
    buffer.add_sample(image, 1, 0, image, False)
    buffer.add_sample(image, 0.5, 0, image, False)
    batch = buffer.random_batch(4)
    assert_same(batch["observations"], np.stack([image] * 4).reshape(shape))
    assert set(buffer.random_batch(100)["actions"][:, 0]) == {0.5, 1}


BAD_PATHS = [
    *(({key: path(0, 3)[key]}, f"'{key}' has 3 steps, expected 4") for key in list(path(0, 1))[1:]),
    ({"actions": None}, "no 'actions'"),
    ({"rewards": 1.0}, "'rewards' is a float"),
    ({"rewards": np.zeros((4, 2))}, "'rewards' has 2 values a step, expected 1"),
    ({"rewards": ["a"] * 4}, "'rewards' has dtype"),
    ({"terminals": [0, 0, 0.5, 1]}, "'terminals' has the value 0.5"),
    ({"actions": [[1], [1, 2], [1], [1]]}, "'actions' must be numbers, of one shape"),
    ({"actions": np.zeros((4, 3))}, r"'actions' has rows of shape \[.\], expected \[.\]"),
    ({"observations": [None] * 4}, "'observations' has dtype object"),
    ({"observations": [{"x": 1}] * 4}, "'next_observations' has rows of shape"),
    ({"actions": [{"x": 1}] * 4}, "'actions' holds dicts, expected numbers"),
    ({"next_observations": np.zeros((4, 3))}, "'next_observations' has rows of shape"),
    ({"env_infos": [{"speed": 1}] * 4}, "env_infos must have 'place'"),
    ({"env_infos": None}, "env_infos must have 'speed'"),
    ({"env_infos": [{"speed": 1, "place": 1}] * 4}, "'place' has 1 values a step, expected 2"),
]


@both
@pytest.mark.parametrize(("changes", "message"), BAD_PATHS)
def test_a_bad_path_is_refused_whole(make, changes, message):
    buffer = make(6, env_info_sizes=SIZES)
    buffer.add_path(path(0, 5))
    before = buffer.get_state()
    with pytest.raises(ValueError, match=message):
        buffer.add_path(path(5, 9, **changes))
    with pytest.raises(ValueError, match=message):
        buffer.add_paths([path(5, 7), path(7, 11, **changes)])
    assert buffer.get_state() == before


@both
def test_other_refusals(make):
    buffer = make(6, env_info_sizes={"speed": 1}, seed=0)
    before, info = buffer.get_state(), {"speed": 1}
    for call, message in [
        (lambda: buffer.random_batch(1), "empty"),
        (lambda: buffer.add_path([path(0, 1)]), "expected a path"),
        (lambda: buffer.add_paths(path(0, 1)), "expected a list of paths"),
        (lambda: buffer.add_paths([path(0, 1), {}]), "path 1: .* no 'observations'"),
        (lambda: buffer.add_sample([1, 2], 0, 0, [1, 2], False), "env_info must have 'speed'"),
        (lambda: buffer.add_sample([1, 2], 0, 0, False, [1, 2], env_info=info), "'terminals'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert buffer.get_state() == before
    with pytest.raises(ValueError, match="memory"):
        make(1e15).add_path(path(0, 1))


@both
def test_nothing_is_shared_with_the_caller(make):
    buffer, steps = make(4), path(0, 4)
    original = copy.deepcopy(steps)
    buffer.add_path(steps)
    assert_same(steps, original)
    for values in [*(steps[key] for key in KEYS), *buffer.random_batch(50).values()]:
        values[:] = 1
    assert held(buffer) == [0, 1, 2, 3]
    batch = buffer.random_batch(50)
    kept = copy.deepcopy(batch)
    buffer.add_path(path(4, 8))
    buffer.random_batch(50)
    assert_same(batch, kept)


def env(observation_space, action_space, **more):
    return SimpleNamespace(observation_space=observation_space, action_space=action_space, **more)


@both
@pytest.mark.parametrize("start", [0, -1])
def test_discrete_actions_are_one_hot(make, start):
    kind, extra = getattr(make, "func", make), getattr(make, "keywords", {})
    world = env(spaces.Box(-9, 9, (2,)), spaces.Discrete(3, start=start), info_sizes={"speed": 1})
    buffer = pickle.loads(pickle.dumps(kind.for_env(20, world, **extra)))
    add_steps(buffer, path(0, 3, actions=np.arange(3) + start))
    buffer.add_path(path(3, 6, actions=np.arange(3)[:, None] + start))
    buffer.add_path(path(6, 9, actions=np.eye(3)))
    for action in (start - 1, start + 3, 0.5):
        with pytest.raises(ValueError, match=f"'actions' .* from {start} to {start + 2}"):
            buffer.add_path(path(0, 2, actions=[0, action]))
    batch = buffer.random_batch(200)
    assert_same(
        batch["actions"], np.eye(3, dtype=np.float32)[batch["rewards"][:, 0].astype(int) % 3]
    )
    assert np.array_equal(batch["speed"], 2 * batch["rewards"])


def test_other_spaces():
    buffer = PathReplayBuffer.for_env(5, env(spaces.Discrete(3), spaces.MultiBinary(2)))
    buffer.add_sample(0, [1, 1], 0, 2, True)
    batch = buffer.random_batch(1)
    assert [batch[key][0].tolist() for key in KEYS] == [[1, 0, 0], [1, 1], [0], [0, 0, 1], [1]]
    pair = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(5)])
    buffer = PathReplayBuffer.for_env(5, env(pair, spaces.Box(0, 1, (2,))))
    with pytest.raises(ValueError, match="'actions' has 1 values a step, expected 2"):
        buffer.add_sample((1, 4), 0.5, 0, (2, 0), False)
    buffer.add_sample((1, 4), [0.5, 1], 0, (2, 0), False)
    assert buffer.random_batch(1)["observations"].tolist() == [[1, 4]]
    with pytest.raises(ValueError, match="'actions' has a Dict space"):
        PathReplayBuffer.for_env(5, env(pair, spaces.Dict(x=pair)))


@both
def test_what_rlkit_calls_each_epoch(make):
    buffer = make(1000)
    assert buffer.get_diagnostics() == {"size": 0}
    buffer.add_path(path(0, 1200))
    buffer.end_epoch(0)
    assert buffer.get_diagnostics() == {"size": 1000}
    assert len(pickle.dumps(buffer.get_snapshot())) < 100


def test_options_as_people_type_them():
    typed = PathReplayBuffer("1e3", "2", 1.0, {"speed": "1"}, "7")
    assert typed.get_state() == PathReplayBuffer(1000, 2, 1, {"speed": 1}, 7).get_state()
    with pytest.warns(UserWarning, match="'action_dims'. Did you mean 'action_dim'"):
        PathReplayBuffer(5, action_dims=2)
    for bad in (
        {"max_replay_buffer_size": 0},
        {"observation_dim": 1.5},
        {"env_info_sizes": ["speed"]},
        {"env_info_sizes": {"rewards": 1}},
        {"one_hot": {"actions": 0}},
    ):
        with pytest.raises(ValueError, match=next(iter(bad))):
            PathReplayBuffer(**{"max_replay_buffer_size": 5} | bad)


@both
@pytest.mark.parametrize("steps", [0, 5, 13])
def test_a_restored_buffer_goes_on_as_the_original(make, steps, tmp_path):
    buffer, other = (make(8, env_info_sizes=SIZES) for _ in range(2))
    buffer.add_path(path(0, steps))
    buffer.save(tmp_path / "replay")
    other.add_path(path(50, 53))
    other.set_state(buffer.get_state())
    copies = [other, load(tmp_path / "replay"), pickle.loads(pickle.dumps(buffer))]
    for each in (buffer, *copies):
        each.add_path(path(steps, steps + 4))
    expected = buffer.random_batch(64)
    for each in copies:
        assert type(each) is type(buffer)
        assert_same(each.random_batch(64), expected)


@both
def test_loading_into_another_size_keeps_the_newest(make, tmp_path):
    buffer = make(8)
    buffer.add_path(path(0, 13))
    buffer.save(tmp_path / "replay")
    assert held(load(tmp_path / "replay", capacity=3)) == [10, 11, 12]
    larger = load(tmp_path / "replay", max_replay_buffer_size=10)
    larger.add_path(path(13, 16))
    assert held(larger) == list(range(6, 16))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: PathReplayBuffer(8), "from EnsembleReplayBuffer"),
        (lambda: EnsembleReplayBuffer(8, num_ensemble=2), "'masks' has rows of shape"),
        (lambda: EnsembleReplayBuffer(8, 5, num_ensemble=3), "'observations' has rows of shape"),
        (lambda: EnsembleReplayBuffer(8, env_info_sizes=SIZES, num_ensemble=3), "'speed'"),
    ],
)
def test_a_state_of_another_layout_is_refused(target, message):
    source, buffer = EnsembleReplayBuffer(8, num_ensemble=3), target()
    source.add_path(path(0, 4))
    before = buffer.get_state()
    with pytest.raises(ValueError, match=message):
        buffer.set_state(source.get_state())
    assert buffer.get_state() == before


@both
def test_threads_see_no_torn_row(make):
    buffer = make(64)
    buffer.add_path(path(0, 1))

    def work(worker):
        for start in range(worker * 10_000, worker * 10_000 + 3000, 30):
            buffer.add_path(path(start, start + 29))
            add_steps(buffer, path(start + 29, start + 30))
            numbers(buffer.random_batch(64))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(held(buffer)) == 64


def test_neither_ray_nor_torch_is_imported():
    code = (
        "import sys; from rllib_mabuffers import EnsembleReplayBuffer;"
        "print({'ray', 'torch', 'gymnasium'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
