"""The Ray actors: one that holds the latest weights, and those that search with them."""

import time
from typing import Any

import gymnasium
import numpy as np
import ray
import torch

from rllib_mabuffers import Game

from .network import ENV, Network, Weights
from .search import search

EPS = 1e-3
MOVES_BETWEEN_FETCHES = 10
GAMES_REANALYSED_AT_ONCE = 16
TEMPERATURES = ([0, 1000, 3000], [1.0, 0.5, 0.25])  # Over training steps.


@ray.remote(num_cpus=0)
class Storage:
    """The learner's latest weights, and the returns that it has not collected yet."""

    def __init__(self, weights: Weights) -> None:
        self._step, self._weights = 0, weights
        self._returns: list[float] = []
        self._reanalysed = 0

    def publish(self, step: int, weights: Weights) -> list[float]:
        self._step, self._weights = step, weights
        returns, self._returns = self._returns, []
        return returns

    def fetch(self, returns: list[float]) -> tuple[int, Weights]:
        self._returns += returns
        return self._step, self._weights

    def count_reanalysed(self, games: int = 0) -> int:
        """Add `games` to those that have been reanalysed, and return the total."""
        self._reanalysed += games
        return self._reanalysed


class Match:
    """One env, and the game so far."""

    def __init__(self, seed: int) -> None:
        self._env = gymnasium.make(ENV)
        self._begin(seed)

    def _begin(self, seed: int | None = None) -> None:
        self.game = Game([self._env.reset(seed=seed)[0]], [], [], [], [])
        self._priorities: list[float] = []

    def move(
        self, action: int, policy: np.ndarray, search_value: float, network_value: float
    ) -> tuple[Game, list[float]] | None:
        """Play `action`. If that ends the game, return it with its priorities."""
        observation, reward, terminated, truncated, _ = self._env.step(action)
        game, priorities = self.game, self._priorities
        game.observations.append(observation)
        game.actions.append(action)
        game.rewards.append(reward)
        game.root_values.append(search_value)
        game.policies.append(policy)
        priorities.append(abs(network_value - search_value) + EPS)
        if not (terminated or truncated):
            return None
        game.truncated = not terminated
        self._begin()
        return game, priorities


@ray.remote(num_cpus=0)
class Player:
    """Plays many games at once, so that each call of the network serves them all."""

    def __init__(self, name: str, envs: int, simulations: int, seed: list[int]) -> None:
        torch.set_num_threads(1)
        self._name, self._simulations = name, simulations
        self._rng = np.random.default_rng(seed)
        self._matches = [Match(int(self._rng.integers(2**31))) for _ in range(envs)]
        self._network = Network()

    def play(self, storage: Any, replay: Any) -> None:
        """Save games to `replay` for as long as the actor lives."""
        returns: list[float] = []
        while True:
            step, weights = ray.get(storage.fetch.remote(returns))
            self._network.set_weights(weights)
            returns = []
            for _ in range(MOVES_BETWEEN_FETCHES):
                for game, priorities in self._move(np.interp(step, *TEMPERATURES)):
                    game.metadata = {"agent_id": self._name, "network_id": str(step)}
                    replay.save_game(game, priorities)
                    returns.append(sum(game.rewards))

    def _move(self, temperature: float) -> list[tuple[Game, list[float]]]:
        observations = np.array([match.game.observations[-1] for match in self._matches])
        found = search(self._network, observations, self._simulations, self._rng)
        odds = found.policies ** (1 / temperature)
        actions = self._rng.multinomial(1, odds / odds.sum(-1, keepdims=True)).argmax(-1).tolist()
        moves = zip(self._matches, actions, *found, strict=True)
        return [ended for match, *move in moves if (ended := match.move(*move)) is not None]


@ray.remote(num_cpus=0)
class Reanalyser:
    """Searches old games again with the latest weights, so that their targets stay fresh."""

    def __init__(self, simulations: int, seed: list[int]) -> None:
        torch.set_num_threads(1)
        self._simulations = simulations
        self._rng = np.random.default_rng(seed)
        self._network = Network()

    def run(self, storage: Any, replay: Any) -> None:
        """Refresh the stalest games in `replay` for as long as the actor lives."""
        while True:
            step, weights = ray.get(storage.fetch.remote([]))
            if not step:  # The games were played with these very weights.
                time.sleep(0.1)
                continue
            self._network.set_weights(weights)
            games = reanalyse(self._network, replay, self._simulations, self._rng)
            storage.count_reanalysed.remote(games)


def reanalyse(network: Network, replay: Any, simulations: int, rng: np.random.Generator) -> int:
    """Refresh the stalest games with one search from all their positions, and count them."""
    stalest = replay.stalest_games(GAMES_REANALYSED_AT_ONCE)
    if not stalest:
        return 0
    observations = np.concatenate([game.observations[:-1] for _, game in stalest])
    found, end = search(network, observations, simulations, rng), 0
    for game_id, game in stalest:
        start, end = end, end + len(game)
        replay.refresh_game(
            game_id, root_values=found.search_values[start:end], policies=found.policies[start:end]
        )
    return len(stalest)
