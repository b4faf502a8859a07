import numpy as np
import pytest

from rllib_mabuffers.games import targets

from . import reference
from .helpers import make_game


def series(games):
    """The arguments of `value_targets` that describe `games`."""
    moves = [
        np.concatenate([getattr(game, name)[: len(game)] for game in games])
        for name in ("rewards", "root_values", "to_plays")
    ]
    return *moves, np.array(list(map(len, games))), np.array([game.truncated for game in games])


@pytest.mark.parametrize("discount", [0.0, 1e-200, 0.5, 0.997, 1.0])
@pytest.mark.parametrize("players", [1, 2, 5, 1000])
def test_value_targets_equal_the_plain_sums(players, discount):
    rng = np.random.default_rng(players)
    names = rng.integers(-(2**31), 2**31, players, np.int32)
    games = [
        make_game(moves, moves, to_plays=rng.choice(names, moves + 1), truncated=truncated)
        for moves in (1, 2, 7, 8, 23)
        for truncated in (True, False)
    ]
    games[-1].rewards[9] = 1e30  # It must leave no trace in the targets that do not include it.
    exact = [make_game(**vars(game)) for game in games]
    for game in exact:
        game.rewards, game.root_values = game.rewards.tolist(), game.root_values.tolist()
    for td_steps in (1, 2, 3, 7, 22, 23, 2**62):
        expected = [
            reference.value_target(game, index, td_steps, discount)
            for game in exact
            for index in range(len(game))
        ]
        found = targets.value_targets(*series(games), td_steps, discount)
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-12)


def test_a_long_game_with_td_steps_as_long():
    game = make_game(40_000, rewards=np.ones(40_000, np.float32), to_plays=np.zeros(40_001, "i4"))
    found = targets.value_targets(*series([game]), 40_000, 1.0)
    assert found.tolist() == list(range(40_000, 0, -1))


@pytest.mark.parametrize("td_steps", [1, 100, 400])
def test_each_reward_is_read_a_few_times_whatever_td_steps_is(td_steps):
    reads = []

    class Counted(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    rewards, *others = series([make_game(400, to_plays=np.arange(401))])
    targets._block_sums.py_func(Counted(rewards), *others, td_steps, 0.9)
    assert 400 <= len(reads) <= 3 * 400
