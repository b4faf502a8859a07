import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rllib_mabuffers import GameReplay, load
from rllib_mabuffers.games.players import read_id
from tests.helpers import assert_same

from . import reference
from .helpers import OPTIONS, assert_same_games, make_game


def filled(games, **options):
    replay = GameReplay(**OPTIONS | options)
    for game in games:
        replay.save_game(game)
    return replay


def assert_matches_reference(replay, games, sampler=None):
    positions = [(game, index) for game in games for index in range(len(game))]
    batch = (sampler or replay).sample(40)
    assert batch["batch_indexes"].min() >= sum(map(len, games[: -replay.window_size]))
    assert set(batch["actions"].flat) <= {0, 1, 2}
    rule = replay.unroll_steps, replay.td_steps, replay.discount
    rows = [reference.targets(*positions[i], *rule) for i in batch["batch_indexes"]]
    for name in rows[0]:
        known = batch["policy_mask"][:, :-1] == 1 if name == "actions" else ...
        expected = np.array([row[name] for row in rows])
        np.testing.assert_allclose(batch[name][known], expected[known], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("players", [1, 2])
@settings(max_examples=100)
@given(st.data(), st.integers(1, 5), st.integers(0, 6), st.integers(1, 14), st.floats(0, 1))
def test_targets_match_the_reference(players, data, window, unroll_steps, td_steps, discount):
    turns = st.lists(st.integers(0, players - 1), min_size=2, max_size=13)
    plans = data.draw(st.lists(st.tuples(turns, st.booleans()), min_size=1, max_size=12))
    games = [
        make_game(len(turns) - 1, seed, to_plays=turns, truncated=cut)
        for seed, (turns, cut) in enumerate(plans)
    ]
    replay = GameReplay(window, unroll_steps, td_steps, discount, seed=0)
    for game in games:
        replay.save_game(game)
    assert_matches_reference(replay, games)
    assert [game.to_plays.tolist() for game in replay.games()] == [p[0] for p in plans[-window:]]


@pytest.mark.parametrize(
    ("truncated", "values", "mask"),
    [(False, [-3, 0, 4, 0], [1, 1, 1, 1]), (True, [-3, -6, 16, 0], [1, 1, 1, 0])],
)
def test_a_player_who_moves_twice_in_a_row(truncated, values, mask):
    game = make_game(3, rewards=[0, 2, 4], root_values=[7, 7, 16], to_plays=[0, 0, 1, 0])
    game.truncated = truncated
    batch = filled([game], td_steps=2, discount=0.5).sample(50)
    row = batch["batch_indexes"].tolist().index(0)
    assert batch["target_values"][row].tolist() == values
    assert batch["value_mask"][row].tolist() == mask


def test_actions_past_the_end_are_random():
    actions = filled([make_game(1)]).sample(3000)["actions"][:, 1:]
    np.testing.assert_allclose(np.bincount(actions.ravel()) / actions.size, [1 / 3] * 3, atol=0.03)


def test_two_hot_targets():
    supports = {"value_support": (-1, 2, 7), "reward_support": (-1, 1, 1)}
    plain = filled([make_game(30)]).sample(64)
    binned = filled([make_game(30)], **supports).sample(64)
    for name, support in zip(["target_values", "target_rewards"], supports.values(), strict=True):
        expected = [[reference.two_hot(v, *support) for v in row] for row in plain[name].tolist()]
        np.testing.assert_allclose(binned[name], expected, atol=1e-6)


def test_positions_are_drawn_and_weighted_by_priority():
    replay = GameReplay(**OPTIONS | {"window_size": "2"}, alpha="0.5", beta=0.5, eps=0)
    replay.save_game(make_game(1))
    replay.save_game(make_game(3), [1, 4, 100])
    replay.update_priorities([3], [-9])
    replay.save_game(make_game(1))
    replay.update_priorities([0], [50])  # Evicted.
    assert replay.priorities().tolist() == [1, 4, 9, 9]
    batch, masses = replay.sample(20000), np.array([1, 2, 3, 3])
    drawn = batch["batch_indexes"] - 1
    np.testing.assert_allclose(np.bincount(drawn) / 20000, masses / 9, atol=0.015)
    np.testing.assert_allclose(batch["weights"], masses[drawn] ** -0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("observations", np.zeros((6, 2))),
        ("observations", np.zeros((7, 5))),
        ("observations", [[0]] * 6 + [[0, 1]]),
        ("actions", []),
        ("actions", [3] * 6),
        ("actions", [0.5] * 6),
        ("rewards", [np.nan] * 6),
        ("root_values", [1e300] * 6),
        ("policies", np.full((6, 4), 0.25)),
        ("policies", -np.ones((6, 3))),
        ("to_plays", [0] * 6),
        ("metadata", [1]),
        ("priorities", [1.0]),
        ("priorities", [-1.0] * 6),
    ],
)
def test_a_refused_game_changes_nothing(field, value):
    replay = filled([make_game()], window_size=1)
    before = replay.get_state()
    game = make_game() if field == "priorities" else make_game(**{field: value})
    with pytest.raises(ValueError, match=field):
        replay.save_game(game, value if field == "priorities" else None)
    assert replay.get_state() == before


def test_games_are_copied_and_keep_their_structure():
    def nested():
        return make_game(2, observations={"a": np.ones((3, 2), np.uint8), "b": (np.arange(3),)})

    game = nested()
    replay = filled([game])
    for held in (game, replay.games()[0]):
        held.observations["a"][:] = held.rewards[:] = held.metadata["agent_id"] = 9
    assert_same_games(replay.games(), [nested()])
    assert replay.sample(5)["observations"]["a"].shape == (5, 2)


def test_stats():
    assert set(filled([]).stats(detailed=True).values()) == {0}
    metadata = [{"agent_id": "gone"}, {"agent_id": "a", "network_id": 7}, {"agent_id": b"a"}, None]
    games = [
        make_game(n, rewards=[2] * n, to_plays=None, metadata=m) for n, m in enumerate(metadata, 1)
    ]
    replay = filled(games, window_size=3, discount=1)
    replay.sample(12)
    assert replay.stats(detailed=True) == {
        "Replay Buffer/Total number of games": 4,
        "Replay Buffer/Games in buffer": 3,
        "Replay Buffer/Positions in buffer": 9,
        "Replay Buffer/Number of agents": 3,
        "Replay Buffer/Number of networks": 2,
        "Replay Buffer/Average total value": 6,
        "Replay Buffer/Average game length": 3,
        "Replay Buffer/Average number of batches per history": 4,
        "Agents/gone: games played": 1,
        "Agents/gone: average total value": 2,
        "Agents/a: games played": 2,
        "Agents/a: average total value": 5,
        "Agents/other: games played": 1,
        "Agents/other: average total value": 8,
        "Networks/7: games played": 1,
        "Networks/7: average total value": 4,
        "Networks/other: games played": 3,
        "Networks/other: average total value": 16 / 3,
    }


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_ids_are_read_and_never_run(protocol, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert read_id(pickle.dumps("zoë", protocol)) == "zoë"
    for number in (0, 7, 300, 70_000, -3, 2**70):
        assert read_id(pickle.dumps(number, protocol)) == str(number)
    assert read_id(pickle.dumps(True, protocol)) == "other"
    assert read_id(b"Jimmy.") == "Jimmy."  # Text, though it is also the pickle of an integer.
    assert read_id(pickle.dumps(Touch(), protocol)) == "other"
    assert not (tmp_path / "ran").exists()


def test_saving_repeats_samples_and_takes_new_options(tmp_path):
    games = [make_game(1 + seed % 7, seed) for seed in range(50)]
    replay = filled(games, alpha=0.7)
    replay.update_priorities(replay.sample(9)["batch_indexes"], np.arange(9))
    replay.save(tmp_path / "games")
    copies = [load(tmp_path / "games"), pickle.loads(pickle.dumps(replay))]
    expected = replay.sample(32)
    for copy in copies:
        assert_same(copy.sample(32), expected)
        assert copy.stats(True) == replay.stats(True)
    changed = load(tmp_path / "games", window_size=4, td_steps=1, discount=0.3)
    assert_matches_reference(changed, games)


def test_a_malformed_state_is_refused():
    replay = filled([make_game()])
    state, before = replay.get_state(), replay.get_state()
    state["table"]["groups"][0]["rows"]["columns"]["actions"]["values"]["dtype"] = "<f4"
    with pytest.raises(ValueError, match="not those of games"):
        replay.set_state(state)
    assert replay.get_state() == before


def test_an_empty_buffer():
    with pytest.raises(ValueError, match="no game"):
        pickle.loads(pickle.dumps(filled([]))).sample(1)


def test_threads():
    replay = filled([], alpha=1)

    def work(seed):
        replay.save_game(make_game(1 + seed % 9, seed))
        replay.update_priorities(replay.sample(16)["batch_indexes"], np.arange(16))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))
    assert replay.stats()["Replay Buffer/Total number of games"] == 200
    assert len(replay.priorities()) == sum(map(len, replay.games()))


@pytest.mark.parametrize("refreshed", [False, True])
def test_visit_counts_as_policies_warn_once_and_are_kept_as_given(refreshed):
    replay, counts = filled([make_game(2)]), [[0.5, 0.5, 0], [30, 20, 0]]

    def store():
        if refreshed:
            replay.refresh_game(0, policies=counts)
        else:
            replay.save_game(make_game(2, policies=counts))

    with pytest.warns(UserWarning, match="sums to 50, not 1"):
        store()
    store()
    assert list(replay.games())[-1].policies.tolist() == counts
