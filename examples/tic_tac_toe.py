"""A masked DQN learns PettingZoo's tic-tac-toe by self-play, with `StepReplay.add_turn`.

One network plays both sides, since each player sees the board from its own side. A transition goes
from a player's turn to its next one, so the opponent's move is a part of the env.
"""

import argparse
import collections
import copy
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pettingzoo.classic import tictactoe_v3
from torch import nn

from rllib_mabuffers import StepReplay

GAMMA, WARM_UP, EPSILON = 0.9, 500, 0.3


def values(q: nn.Module, obs: dict[str, Any]) -> torch.Tensor:
    """The value of each move. An illegal one is worth less than a loss."""
    board, mask = torch.as_tensor(obs["observation"]), torch.as_tensor(obs["action_mask"])
    return q(board.flatten(-3).float()).masked_fill(mask == 0, -9.0)


def choose(q: nn.Module, obs: dict[str, Any], epsilon: float, rng: np.random.Generator) -> int:
    if rng.random() < epsilon:
        return int(rng.choice(obs["action_mask"].nonzero()[0]))
    with torch.no_grad():
        return int(values(q, obs).argmax())


def train(seed: int, games: int, every: int) -> Iterator[tuple[int, nn.Module]]:
    """Yields the games so far and the network, at the start and after `every` games."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    rng, env = np.random.default_rng(seed), tictactoe_v3.env()
    replay = StepReplay.for_env(env, 50_000, alpha=0.6, seed=seed)
    q = nn.Sequential(
        nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 9)
    )
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)

    yield 0, q
    for game in range(1, games + 1):
        env.reset()
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            action = None if terminated or truncated else choose(q, obs, EPSILON, rng)
            replay.add_turn(agent, obs, reward, terminated, truncated, action)
            env.step(action)

        if len(replay) >= WARM_UP:
            batch = replay.sample(256, device="cpu")
            with torch.no_grad():
                best = values(q, batch["new_obs"]).argmax(1, keepdim=True)
                later = values(target, batch["new_obs"]).gather(1, best)[:, 0]
                goal = batch["rewards"] + GAMMA * ~batch["terminateds"] * later
            errors = values(q, batch["obs"]).gather(1, batch["actions"][:, None])[:, 0] - goal
            optimizer.zero_grad()
            (batch["weights"] * errors**2).mean().backward()
            optimizer.step()
            replay.update_priorities(batch["batch_indexes"], errors)
        if game % 100 == 0:
            target.load_state_dict(q.state_dict())
        if game % every == 0:
            yield game, q


def against_random(q: nn.Module, games: int, epsilon: float = 0) -> dict[str, float]:
    """The shares of games that `q` wins, draws and loses. It begins every other one."""
    rng, env = np.random.default_rng(0), tictactoe_v3.env()
    results: collections.Counter[int] = collections.Counter()
    for game in range(games):
        env.reset()
        ours = env.possible_agents[game % 2]
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            if terminated or truncated:
                results[reward] += agent == ours
                env.step(None)
            else:
                env.step(choose(q, obs, epsilon if agent == ours else 1, rng))
    return {name: results[r] / games for name, r in [("wins", 1), ("draws", 0), ("loses", -1)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--games", type=int, default=15_000)
    arguments, start = parser.parse_args(), time.monotonic()
    print("Against random play, in 2,000 games. The first line is random play itself.")
    for games, q in train(arguments.seed, arguments.games, max(1, arguments.games // 3)):
        shares = against_random(q, 2000, epsilon=0 if games else 1)
        results = "  ".join(f"{name} {share:5.1%}" for name, share in shares.items())
        print(f"{time.monotonic() - start:4.0f} s  {games:>6,} games  {results}")


if __name__ == "__main__":
    main()
