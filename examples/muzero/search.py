"""Monte Carlo tree search in the learned model, on one tree for each env at once."""

from typing import NamedTuple

import numpy as np
import torch

from .network import ACTIONS, DISCOUNT, STATE, Network

EXPLORATION = 1.25
NOISE_SHAPE, NOISE_SHARE = 0.3, 0.25


class Found(NamedTuple):
    policies: np.ndarray
    """Each root's visits, as a distribution over actions."""
    search_values: np.ndarray
    network_values: np.ndarray


class Forest:
    """Trees as arrays over (tree, node, action). Node 0 is the root, and simulation n adds n."""

    def __init__(self, trees: int, nodes: int) -> None:
        edges = (trees, nodes, ACTIONS)
        self.states = np.zeros((trees, nodes, STATE), np.float32)
        self.children = np.zeros(edges, np.int64)  # 0 until the edge is expanded.
        self.priors, self.rewards = np.zeros(edges), np.zeros(edges)
        self.visits, self.totals = np.zeros(edges), np.zeros(edges)
        self.values = np.zeros((trees, nodes))
        self.low, self.high = np.full(trees, np.inf), np.full(trees, -np.inf)

    def best_actions(self, nodes: int) -> np.ndarray:
        """The action with the highest upper confidence bound, at each of the first `nodes`."""
        visits, totals = self.visits[:, :nodes], self.totals[:, :nodes]
        parent_visits = 1 + visits.sum(-1, keepdims=True)
        # An untried action is taken to be as good as its node.
        node_values = (self.values[:, :nodes, None] + totals.sum(-1, keepdims=True)) / parent_visits
        values = np.where(visits > 0, totals / np.maximum(visits, 1), node_values)
        values /= np.maximum(self.high - self.low, 0.01)[:, None, None]
        bonus = EXPLORATION * self.priors[:, :nodes] * np.sqrt(parent_visits) / (1 + visits)
        return (values + bonus).argmax(-1)

    def descend(self, nodes: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The edges from the roots to unexpanded ones: for each depth, (trees, nodes, actions)."""
        best = self.best_actions(nodes)
        trees, at, path = np.arange(len(best)), np.zeros(len(best), np.int64), []
        while len(trees):
            path.append((trees, at, best[trees, at]))
            children = self.children[path[-1]]
            trees, at = trees[children > 0], children[children > 0]
        return path

    def back_up(self, path: list[tuple[np.ndarray, ...]], leaf_values: np.ndarray) -> None:
        values = leaf_values.astype(np.float64)
        for edge in reversed(path):
            trees = edge[0]
            values[trees] = self.rewards[edge] + DISCOUNT * values[trees]
            self.totals[edge] += values[trees]
            self.visits[edge] += 1
            means = self.totals[edge] / self.visits[edge]
            self.low[trees] = np.minimum(self.low[trees], means)
            self.high[trees] = np.maximum(self.high[trees], means)


@torch.inference_mode()
def search(
    network: Network, observations: np.ndarray, simulations: int, rng: np.random.Generator
) -> Found:
    """Search from each of `observations`, with Dirichlet noise on the roots' priors."""
    count = len(observations)
    forest, trees = Forest(count, simulations + 1), np.arange(count)

    def expand(node: int, states: torch.Tensor) -> None:
        logits, values = network.predict(states)
        forest.states[:, node], forest.values[:, node] = states.numpy(), values.numpy()
        forest.priors[:, node] = logits.softmax(-1).numpy()

    expand(0, network.represent(torch.from_numpy(observations)))
    noise = rng.dirichlet([NOISE_SHAPE] * ACTIONS, count)
    forest.priors[:, 0] += NOISE_SHARE * (noise - forest.priors[:, 0])

    parents, actions = np.zeros((2, count), np.int64)
    for node in range(1, simulations + 1):
        path = forest.descend(node)
        for going, at, taken in path:
            parents[going], actions[going] = at, taken
        states = torch.from_numpy(forest.states[trees, parents])
        states, rewards = network.advance(states, torch.from_numpy(actions))
        forest.children[trees, parents, actions] = node
        forest.rewards[trees, parents, actions] = rewards.numpy()
        expand(node, states)
        forest.back_up(path, forest.values[:, node])
    search_values = forest.totals[:, 0].sum(-1) / simulations
    return Found(forest.visits[:, 0] / simulations, search_values, forest.values[:, 0])
