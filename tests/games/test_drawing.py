"""The options `draw`, `normalize_weights` and `new_priority`."""

import pickle

import numpy as np
import pytest

from rllib_mabuffers import GameReplay
from rllib_mabuffers.core import options
from tests.helpers import assert_same

from . import reference
from .helpers import OPTIONS, make_game


def numbered(number, moves, **changes):
    """A game whose observations are (its number, the position)."""
    observations = np.float32([[number, index] for index in range(moves + 1)])
    return make_game(moves, number, observations=observations, **changes)


def test_a_game_is_drawn_evenly_and_then_a_position_up_to_the_final_one(new_replay):
    replay = new_replay(draw="games", window_size=2)
    games = [numbered(0, 2), numbered(1, 1, truncated=True), numbered(2, 4, truncated=False)]
    for game in games:
        replay.save_game(game, np.arange(len(game)) + 1)
    batch = replay.sample(10_000)
    places, rows, counts = np.unique(
        batch["observations"].astype(int), axis=0, return_index=True, return_counts=True
    )
    assert places.tolist() == [[1, 0], [1, 1], *([2, index] for index in range(5))]
    np.testing.assert_allclose(counts / 10_000, [1 / 4] * 2 + [1 / 10] * 5, atol=0.015)
    assert batch["batch_indexes"][rows].tolist() == [2, -1, 3, 4, 5, 6, -1]
    assert set(batch["weights"]) == {1}
    for (number, index), row in zip(places, rows, strict=True):
        expected = reference.targets(games[number], index, 3, 4, 0.9)
        played = len(games[number]) - index
        assert batch["actions"][row, :played].tolist() == expected.pop("actions")[:played]
        for name, values in expected.items():
            np.testing.assert_allclose(batch[name][row], values, atol=1e-5, err_msg=name)
    assert batch["value_mask"][rows[[1, 6]]].tolist() == [[0] * 4, [1] * 4]
    actions = batch["actions"][batch["batch_indexes"] == -1]
    np.testing.assert_allclose(np.bincount(actions.ravel()) / actions.size, [1 / 3] * 3, atol=0.03)


def test_updates_to_a_final_position_are_ignored(new_replay):
    replay = new_replay(draw="games", eps=0)
    replay.save_game(numbered(0, 1)), replay.save_game(numbered(1, 1))
    batch = replay.sample(50)
    replay.update_priorities(batch["batch_indexes"], 2 + 100 * batch["observations"][:, 1:])
    replay.update_priorities([-1], [9])
    assert replay.priorities().tolist() == [2, 2]
    with pytest.raises(ValueError, match="batch_indexes"):
        replay.update_priorities([-2], [1])


def test_the_default_draws_no_final_position(new_replay):
    replay = new_replay()
    replay.save_game(numbered(0, 2))
    assert set(replay.sample(99)["observations"][:, 1]) == {0, 1}
    with pytest.raises(ValueError, match="batch_indexes"):
        replay.update_priorities([-1], [1])


def test_a_final_position_keeps_its_structure_and_its_values():
    replay = GameReplay(**OPTIONS, draw="games")
    for last in (1, 0.5):
        replay.save_game(make_game(1, observations={"a": ([0, last],)}))
    copy = pickle.loads(pickle.dumps(replay))
    assert_same(batch := replay.sample(99), copy.sample(99))
    assert set(batch["observations"]["a"][0]) == {0, 0.5, 1}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"draw": "games", "alpha": 0.1}, "alpha must be 0"),
        *(({name: "max"}, name) for name in ("draw", "normalize_weights", "new_priority")),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        GameReplay(**OPTIONS | given)


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0.5), (10, 4)])
def test_weights_are_divided_by_the_largest_in_the_batch(new_replay, alpha, beta):
    priorities, weights = np.array([1e-12, 1, 1.1]), {}
    for by in ("buffer", "batch"):
        replay = new_replay(alpha=alpha, beta=beta, eps=0, normalize_weights=by)
        replay.save_game(make_game(3), priorities)
        batch = replay.sample(50)
        weights[by] = batch["weights"]
    assert weights["buffer"].max() < 1e-5
    expected = priorities[batch["batch_indexes"]] ** (-alpha * beta)
    np.testing.assert_allclose(weights["batch"], expected, rtol=1e-6)
    assert weights["batch"].max() == 1


@pytest.mark.parametrize(("name", "value"), [("normalize_weights", "batch"), ("beta", 0.4)])
def test_a_setting_for_weights_that_are_all_one_warns(monkeypatch, name, value):
    monkeypatch.setattr(options.warn_once, "_given", set())
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        GameReplay(**OPTIONS, **{name: value})


@pytest.mark.parametrize(("which", "expected"), [("held", [5, 2]), ("ever", [1, 9])])
def test_a_new_game_gets_the_largest_priority_held(new_replay, which, expected):
    replay = new_replay(alpha=1, eps=0, new_priority=which)
    replay.save_game(make_game(3), [5, 5, 5])
    replay.save_game(make_game(1))
    first = replay.priorities()[-1]
    replay.update_priorities([0], [9])
    replay.update_priorities([0, 1, 2, 3], [1, 2, 1, 1])
    replay.save_game(make_game(1))
    assert [first, replay.priorities()[-1]] == expected


@pytest.mark.parametrize("window", [1, 2, 9])
def test_the_largest_priority_held_follows_updates_eviction_and_loading(window):
    rng = np.random.default_rng(window)
    replay = GameReplay(**OPTIONS | {"window_size": window}, alpha=1, new_priority="held")
    saved = 0
    for turn in range(200):
        moves = int(rng.integers(1, 150 if 60 < turn < 90 else 5))  # The ring grows and shrinks.
        if turn and rng.random() < 0.5:
            replay.save_game(make_game(moves), rng.random(moves) * rng.random())
        else:
            largest = replay.priorities().max() if turn else 1
            replay.save_game(make_game(moves))
            assert set(replay.priorities()[-moves:]) == {largest}
        saved += moves
        replay.update_priorities(rng.integers(max(0, saved - 30), saved, 5), rng.random(5))
        if turn % 70 == 69:
            replay.set_state(replay.get_state())
