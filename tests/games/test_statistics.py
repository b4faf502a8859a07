import pickle
import warnings

import numpy as np
import pytest

from rllib_mabuffers import GameReplay, load
from rllib_mabuffers.games import tallies
from tests.saving.specimens import FIXTURES

from .helpers import OPTIONS, make_game


def won(total, agent="a", network="n"):
    return make_game(1, rewards=[total], metadata={"agent_id": agent, "network_id": network})


def test_counts_only_grow_and_survive_a_snapshot(new_replay, tmp_path):
    replay, before = new_replay(window_size=2), {}
    for turn in range(9):
        replay.save_game(won(turn, f"a{turn // 3}", f"n{turn // 2}"))
        stats = replay.stats(detailed=True)
        assert before.keys() <= stats.keys()
        counts = (key for key in before if "played" in key or "Number" in key)
        assert all(stats[key] >= before[key] for key in counts)
        before = stats
    assert stats["Replay Buffer/Number of agents"] == 3
    assert stats["Replay Buffer/Number of networks"] == 5
    assert (stats["Agents/a0: games played"], stats["Agents/a0: average total value"]) == (3, 1)
    assert stats["Networks/n0: games played"] == 2
    assert stats["Networks/n0: average total value"] == 0.5
    replay.save(tmp_path / "games")
    loaded = load(tmp_path / "games")
    assert loaded.stats(detailed=True) == stats
    loaded.save_game(won(5, "a0", "n0"))
    assert loaded.stats(detailed=True)["Agents/a0: average total value"] == 2


def test_an_agents_average_covers_its_last_thousand_games_and_a_networks_all(new_replay):
    replay, game = new_replay(window_size=1), won(0)
    for total in range(1003):
        game.rewards = [total]
        replay.replay.save_game(game)
    replay.replay.set_state(replay.replay.get_state())
    replay.save_game(won(1003))
    stats = replay.stats(detailed=True)
    assert stats["Agents/a: games played"] == stats["Networks/n: games played"] == 1004
    assert stats["Agents/a: average total value"] == np.mean(range(4, 1004))
    assert stats["Networks/n: average total value"] == np.mean(range(1004))


def test_ids_past_the_limit_count_as_other(monkeypatch):
    monkeypatch.setattr(tallies, "MOST_IDS", 2)
    replay = GameReplay(**OPTIONS)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for network in (None, 1, 2, 3, 4, 1):
            replay.save_game(won(1, network=network))
    assert ["2 values of network_id" in str(warning.message) for warning in caught] == [True]
    stats = replay.stats(detailed=True)
    assert [stats[f"Networks/{name}: games played"] for name in (1, 2, "other")] == [2, 1, 3]
    assert stats["Replay Buffer/Number of networks"] == 3


def test_a_refused_game_is_not_counted(new_replay):
    replay = new_replay()
    replay.save_game(won(1))
    before = replay.stats(detailed=True)
    with pytest.raises(ValueError, match="observations"):
        replay.save_game(make_game(shape=(5,)))
    assert replay.stats(detailed=True) == before


def test_an_older_snapshot_starts_from_the_games_that_it_holds():
    replay = load(FIXTURES / "v1" / "games.zip")
    stats = replay.stats(detailed=True)
    assert stats["Replay Buffer/Total number of games"] == 7
    assert [stats[f"Agents/agent {n}: games played"] for n in (0, 1)] == [3, 2]
    # Two players take turns, and each move's reward is 1.
    totals = [sum((-0.9) ** i for i in range(len(game))) for game in replay.games()]
    assert stats["Agents/agent 1: average total value"] == pytest.approx(np.mean(totals[1::2]))
    assert stats["Replay Buffer/Average total value"] == pytest.approx(np.mean(totals))
    assert [game_id for game_id, _ in replay.stalest_games(9)] == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("rewards", "to_plays", "discount", "total"),
    [
        ([0, 0, 0, 1], [0, 1, 0, 1, 0], 1, -1),
        ([1] * 500, None, 0.99, 99.34),
        ([1, 2, 4, 8], [2, 2, 0, 1, 2], 0.5, 1 + 1 - 1 - 1),
    ],
)
def test_total_value_is_signed_and_discounted(new_replay, rewards, to_plays, discount, total):
    replay = new_replay(discount=discount)
    replay.save_game(make_game(len(rewards), rewards=rewards, to_plays=to_plays, metadata=None))
    totals = [value for key, value in replay.stats(True).items() if key.endswith("total value")]
    assert totals == pytest.approx([total] * 3, abs=0.005)


def test_a_pickled_integer_names_a_network(new_replay):
    replay = new_replay()
    replay.save_game(won(1, network=pickle.dumps(7)))
    assert replay.stats(detailed=True)["Networks/7: games played"] == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["tallies"]["Agents"].update(ids=["a", "a"]),
        lambda state: state["tallies"]["Agents"].update(ids=["a"]),
        lambda state: state["tallies"]["Networks"]["games"].update({"$array": bytes(8)}),
        lambda state: state["stalest"].update({"$array": bytes(16)}),
    ],
)
def test_a_malformed_state_is_refused(damage):
    replay = GameReplay(**OPTIONS)
    replay.save_game(won(1, "a")), replay.save_game(won(1, "b"))
    state, before = replay.get_state(), replay.get_state()
    damage(state)
    with pytest.raises(ValueError, match="cannot read the state"):
        replay.set_state(state)
    assert replay.get_state() == before
