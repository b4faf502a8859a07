"""The calls that rlkit's and SUNRISE's programs make, as they make them."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

from rllib_mabuffers import EnsembleReplayBuffer, PathReplayBuffer, load

from ..helpers import assert_same
from .helpers import both, held, numbers, path
from .test_plain import env

WORLD = env(spaces.Box(-9, 9, (2,)), spaces.Box(-9, 9, (1,)))


def test_for_env_takes_rlkits_keywords():
    for kind, more in ((PathReplayBuffer, {}), (EnsembleReplayBuffer, {"num_ensemble": 3})):
        expected = kind(7, 2, 1, {"speed": 1}, 0, **more).get_state()
        more |= {"seed": 0}
        for buffer in (
            kind.for_env(max_replay_buffer_size=7, env=WORLD, env_info_sizes={"speed": 1}, **more),
            kind.for_env(size=7, env=WORLD, env_info_sizes={"speed": 1}, **more),
            kind.for_env(7, WORLD, {"speed": 1}, **more),
        ):
            assert buffer.get_state() == expected
        for given, message in [
            ({"size": 7, "max_replay_buffer_size": 7, "env": WORLD}, "same option"),
            ({"env": WORLD}, "needs max_replay_buffer_size"),
            ({"size": 7}, "env must"),
        ]:
            with pytest.raises(ValueError, match=message):
                kind.for_env(**given, **more)


def test_the_ensembles_for_env_takes_sunrises_call(tmp_path):
    for_env = EnsembleReplayBuffer.for_env
    expected = EnsembleReplayBuffer(7, 2, 1, seed=0, num_ensemble=3, log_dir=tmp_path).get_state()
    assert for_env(7, WORLD, 3, log_dir=str(tmp_path), seed=0).get_state() == expected
    assert for_env(7, WORLD, np.int64(3), tmp_path, None, seed=0).get_state() == expected
    assert for_env(7, WORLD, None, num_ensemble=3, log_dir=tmp_path, seed=0).get_state() == expected
    with pytest.raises(ValueError, match="num_ensemble is given twice"):
        for_env(7, WORLD, 3, num_ensemble=3)
    with pytest.raises(ValueError, match="by position"):
        for_env(7, WORLD, 3, tmp_path, None, 0)


@both
def test_save_buffer_and_load_buffer(make, tmp_path):
    buffer, other = (make(8, log_dir=tmp_path / "run") for _ in range(2))
    buffer.add_path(path(0, 3))
    buffer.save_buffer(4)
    expected = buffer.random_batch(20)
    buffer.add_path(path(3, 6))
    pickle.loads(pickle.dumps(buffer)).save_buffer(-1)
    assert held(load(tmp_path / "run" / "buffer" / "4.zip", log_dir=None)) == [0, 1, 2]
    for each in (buffer, other):
        each.load_buffer(4)
        assert_same(each.random_batch(20), expected)
    buffer.load_buffer(-1)
    with pytest.raises(FileNotFoundError, match=r"5\.zip"):
        buffer.load_buffer(5)
    with pytest.raises(ValueError, match="epoch"):
        buffer.save_buffer("../best")
    assert held(buffer) == list(range(6))
    for call in (make(8).save_buffer, make(8).load_buffer):
        with pytest.raises(ValueError, match="log_dir"):
            call(0)


@both
def test_without_replacement_rows_are_distinct_and_even(make):
    buffer = make(10, seed=0, replace=False)
    with pytest.raises(ValueError, match="empty"):
        buffer.random_batch(1)
    buffer.add_path(path(0, 14))
    assert sorted(numbers(buffer.random_batch(10))) == list(range(4, 14))
    assert len(buffer.random_batch(0)["rewards"]) == 0
    assert_same(pickle.loads(pickle.dumps(buffer)).random_batch(9), buffer.random_batch(9))
    draws = np.array([buffer.random_batch(4)["rewards"][:, 0] for _ in range(1000)], int) - 4
    assert all(len(set(draw)) == 4 for draw in draws.tolist())
    for column in draws.T:
        assert ((np.bincount(column) - 100) ** 2 / 100).sum() < 27.9  # Chi-square, p = 0.001.


@both
def test_a_batch_larger_than_the_buffer_warns_and_is_drawn_with_replacement(make):
    buffer = make(10, seed=0, replace="false")
    buffer.add_path(path(0, 3))
    with pytest.warns(UserWarning, match="4 distinct rows out of 3") as caught:
        batches = [buffer.random_batch(4), buffer.random_batch(50)]
    assert (len(caught), len(numbers(batches[0])), set(numbers(batches[1]))) == (1, 4, {0, 1, 2})


@both
def test_clear_empties_the_buffer_and_keeps_its_options(make):
    buffer = make(4, env_info_sizes={"speed": 1}, seed=0, replace=False)
    options = buffer.get_state()["options"]
    buffer.add_path(path(0, 6))
    buffer.clear()
    assert (buffer.num_steps_can_sample(), buffer.get_state()["options"]) == (0, options)
    with pytest.raises(ValueError, match="empty"):
        buffer.random_batch(1)
    buffer.add_path(path(10, 15))
    batch = buffer.random_batch(4)
    assert sorted(numbers(batch)) == [11, 12, 13, 14]
    assert_same(batch["speed"], 2 * batch["rewards"])


def seen(t):
    """The Dict observation of step `t`, or of each of several steps."""
    t = np.asarray(t)
    image = np.multiply.outer(t, np.ones((2, 3))).astype(np.uint8)
    return {"image": image, "task": {"name": t.astype("U2"), "pair": (t, t / 2)}}


def dict_path(start, stop, form):
    steps = np.arange(start, stop)
    return path(start, stop, observations=form(steps), next_observations=form(steps + 1))


FORMS = [
    seen,
    lambda steps: [seen(t) for t in steps],
    lambda steps: np.array([seen(t) for t in steps]),
    lambda steps: np.array([seen(t) for t in steps])[:, None],
]


@both
def test_dict_observations_are_stored_and_sampled(make, tmp_path):
    kind, more = getattr(make, "func", make), getattr(make, "keywords", {})
    space = spaces.Dict(image=spaces.Box(0, 255, (2, 3), np.uint8), task=spaces.Dict())
    buffer = kind.for_env(11, env(space, WORLD.action_space), seed=0, **more)
    buffer.add_paths([dict_path(3 * n, 3 * n + 3, form) for n, form in enumerate(FORMS)])
    buffer.add_sample(seen(12), [6.0], 12, dict(reversed(seen(13).items())), True)
    buffer.add_path(dict_path(13, 15, seen))
    buffer.save(tmp_path / "buffer")
    batch = load(tmp_path / "buffer").random_batch(200)
    steps = batch["rewards"][:, 0].astype(int)
    assert set(steps) == set(range(4, 15))
    assert_same(batch["observations"], seen(steps))
    assert_same(batch["next_observations"], seen(steps + 1))


@both
@pytest.mark.parametrize(
    ("observations", "message"),
    [
        ([{"x": 1}, {"y": 1}], "same members"),
        ([{"x": 1}, 1], "same members"),
        ([{"x": (1, 2)}, {"x": (1,)}], "same members"),
        ([{}, {}], "without members"),
        ([{"x": [1]}, {"x": [1, 2]}], "one shape"),
        ([{"x": None}] * 2, "numbers or text"),
        ([{"x": 1}, {"x": "a"}], "has a member"),
        ({"x": "ab"}, "numbers or text"),
        ({"x": [1, 2], "y": [1]}, "members of one length"),
        ({"y": [1, 2]}, "has rows of shape"),
        ({"x": [[1], [2]]}, "member 'x' has rows of shape"),
        ([1, 2], "has rows of shape"),
    ],
)
def test_bad_dict_observations_are_refused(make, observations, message):
    buffer = make(5)
    buffer.add_sample({"x": 0}, 0, 0, {"x": 1}, False)
    before = buffer.get_state()
    with pytest.raises(ValueError, match=f"'observations'.* {message}"):
        buffer.add_path(path(0, 2, observations=observations, next_observations=observations))
    assert buffer.get_state() == before


def test_dict_observations_cannot_be_stored_flat():
    with pytest.raises(ValueError, match="'observations' holds dicts, expected 2 values"):
        PathReplayBuffer(5, 2).add_sample({"x": [0, 1]}, 0, 0, {"x": [0, 1]}, False)
