import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rllib_mabuffers import GameReplay, load

from .helpers import OPTIONS, assert_same_games, make_game
from .test_replay import assert_matches_reference


def order(replay):
    return [game_id for game_id, _ in replay.stalest_games(99)]


def test_the_stalest_games_are_those_longest_since_saved_or_refreshed(new_replay, tmp_path):
    replay, games = new_replay(window_size=3), [make_game(2 + seed, seed) for seed in range(5)]
    assert replay.stalest_games(2) == []
    for game in games[:4]:
        replay.save_game(game)
    assert replay.stalest_games(0) == []
    ids, copies = zip(*replay.stalest_games(2), strict=True)
    assert ids == (1, 2)
    assert_same_games(copies, games[1:3])
    copies[0].rewards[:] = copies[0].observations[:] = 9
    assert_same_games(replay.games(), games[1:4])
    replay.refresh_game(2, policies=games[2].policies)
    replay.refresh_game(1)
    assert order(replay) == [3, 2, 1]
    replay.save_game(games[4])  # Game 1 is the oldest, however fresh.
    assert order(replay) == [3, 2, 4]
    replay.save(tmp_path / "games")
    assert order(load(tmp_path / "games")) == [3, 2, 4]
    assert order(load(tmp_path / "games", window_size=2)) == [3, 4]


def test_a_refresh_replaces_what_is_given_and_keeps_the_rest(new_replay):
    replay, games = new_replay(alpha=1), [make_game(3, seed) for seed in range(3)]
    for game in games:
        replay.save_game(game, [1, 2, 3])
    stats, new = replay.stats(True), make_game(3, 9)
    replay.refresh_game(0, root_values=new.root_values.tolist())
    replay.refresh_game(np.int64(1), policies=new.policies)
    games[0].root_values, games[1].policies = new.root_values, new.policies
    assert_same_games(replay.games(), games)
    assert (replay.priorities().tolist(), replay.stats(True)) == ([1, 2, 3] * 3, stats)


def test_an_evicted_id_is_ignored(new_replay):
    replay = new_replay(window_size=1)
    replay.save_game(make_game(2)), replay.save_game(make_game(3))
    before = replay.replay.get_state()
    replay.refresh_game(0, [1, 2], np.ones((2, 3)))
    assert replay.replay.get_state() == before


def test_a_refused_refresh_changes_nothing(new_replay):
    replay, values, policies = new_replay(), np.ones(2), np.ones((2, 3))
    replay.save_game(make_game(2)), replay.save_game(make_game(3))
    before = replay.replay.get_state()
    for arguments, name in [
        *(((game_id, values, policies), "id") for game_id in (2, -1, 0.5, None, 2**70)),
        *(((0, bad, policies), "root_values") for bad in ([], [1] * 3, [1, np.nan], 1, policies)),
        *(
            ((0, values, bad), "policies")
            for bad in ([], values, policies[:1], policies[:, :2], -policies, policies * np.inf)
        ),
    ]:
        with pytest.raises(ValueError, match=f"{name} .*must"):
            replay.refresh_game(*arguments)
    with pytest.raises(ValueError, match="n must"):
        replay.stalest_games(-1)
    assert replay.replay.get_state() == before


SAVES = st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=13), st.booleans())
REFRESHES = st.tuples(st.integers(0, 6), st.booleans(), st.booleans())


def assert_refreshes_match_the_reference(replay, local, calls):
    games, stale = [], []
    for seed, call in enumerate(calls):
        if len(call) == 2:
            games.append(make_game(len(call[0]) - 1, seed, to_plays=call[0], truncated=call[1]))
            replay.save_game(games[-1])
            stale.append(len(games) - 1)
            continue
        game_id = (len(games) - 1 - call[0]) % len(games)
        new = vars(make_game(len(games[game_id]), seed))
        names = [n for n, given in zip(("root_values", "policies"), call[1:], strict=True) if given]
        replay.refresh_game(game_id, **{name: new[name] for name in names})
        vars(games[game_id]).update({name: new[name] for name in names})
        stale.append(stale.pop(stale.index(game_id)))
    assert_matches_reference(local, games, replay)
    assert order(replay) == [i for i in stale if i >= len(games) - local.window_size]


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 5), st.integers(0, 6), st.integers(1, 14), st.floats(0, 1)),
    SAVES,
    st.lists(SAVES | REFRESHES, min_size=3, max_size=25),
)
def test_refreshed_targets_match_the_reference(rule, first, calls):
    replay = GameReplay(*rule, seed=0)
    assert_refreshes_match_the_reference(replay, replay, [first, *calls])


@settings(max_examples=8)
@given(SAVES, st.lists(SAVES | REFRESHES, min_size=5, max_size=12))
def test_refreshed_targets_match_the_reference_over_a_socket(serve, first, calls):
    client = serve({"window_size": 3})
    assert_refreshes_match_the_reference(client, client.replay, [first, *calls])


def test_a_refresh_across_the_end_of_the_ring():
    replay = GameReplay(**OPTIONS | {"window_size": 2})
    calls = [call for _ in range(30) for call in (([0, 1] * 4, False), (0, True, True))]
    for count in range(2, len(calls), 8):
        replay.set_state(GameReplay(**OPTIONS).get_state())
        assert_refreshes_match_the_reference(replay, replay, calls[:count])
