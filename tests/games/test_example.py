from examples.muzero.actors import reanalyse
from examples.muzero.learner import Learner
from examples.muzero.network import Network
from examples.muzero.replays import on_ray
from examples.muzero.search import search

import numpy as np
import torch

from rllib_mabuffers import GameReplay

from .helpers import OPTIONS, assert_same_games, make_game


def test_the_search_finds_the_reward_that_the_learner_was_shown():
    torch.manual_seed(0)
    replay, learner = GameReplay(**OPTIONS | {"unroll_steps": 1}), Learner()
    start = np.zeros((2, 4), np.float32)
    for action in (0, 1):
        replay.save_game(
            make_game(
                1, observations=start, actions=[action], rewards=[action], policies=[[0.5] * 2]
            )
        )
    for _ in range(150):
        learner.train(replay.sample(16))
    found = search(learner.network, start, 16, np.random.default_rng(0))
    assert (found.policies[:, 1] > 0.7).all()


def test_reanalyse_gives_each_game_the_search_of_its_own_positions(new_replay):
    torch.manual_seed(0)
    replay, network = new_replay(), Network()
    assert reanalyse(network, replay, 4, np.random.default_rng(0)) == 0
    games = [make_game(moves, moves, width=2, shape=(4,)) for moves in (3, 1, 5)]
    for game in games:
        replay.save_game(game)
    assert reanalyse(network, replay, 4, np.random.default_rng(0)) == 3
    observations = np.concatenate([game.observations[:-1] for game in games])
    found = search(network, observations, 4, np.random.default_rng(0))
    for name, expected in (("root_values", found.search_values), ("policies", found.policies)):
        held = np.concatenate([getattr(game, name) for game in replay.games()])
        np.testing.assert_allclose(held, expected, rtol=1e-6)


def test_the_replay_works_as_a_ray_actor(ray_running):
    with on_ray(OPTIONS) as replay:
        replay.save_game(make_game(), np.ones(6))
        replay.update_priorities(replay.sample(4)["batch_indexes"], np.full(4, 3.0))
        assert replay.priorities().max() > 3
        assert_same_games(replay.games(), [make_game()])
        replay.refresh_game(0, root_values=np.ones(6))
        assert replay.stalest_games(1)[0][1].root_values.tolist() == [1] * 6
