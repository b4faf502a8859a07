"""Double DQN on vectorised CartPole-v1, in a plain PyTorch loop with `StepReplay`."""

import argparse
import collections
import copy
import time
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rllib_mabuffers import StepReplay

ENVS, GAMMA, WARM_UP = 8, 0.99, 1_000


def train(seed: int, steps: int, learns: bool = True) -> Iterator[tuple[int, float]]:
    """Yields the env steps so far and the mean return of the last 50 episodes, now and then."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    rng, returns = np.random.default_rng(seed), collections.deque([0.0], maxlen=50)
    envs = gym.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    replay = StepReplay.for_env(envs, 100_000, alpha=0.6, seed=seed)
    q = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)

    obs, _ = envs.reset(seed=seed)
    for turn in range(1, steps // ENVS + 1):
        with torch.no_grad():
            greedy = q(torch.from_numpy(obs)).argmax(1).numpy()
        epsilon = max(0.02, 1 - turn * ENVS / 10_000) if learns else 1
        actions = np.where(rng.random(ENVS) < epsilon, rng.integers(2, size=ENVS), greedy)
        new_obs, rewards, terminateds, truncateds, infos = envs.step(actions)
        replay.add(obs, actions, rewards, new_obs, terminateds, truncateds, infos)
        obs = new_obs
        if "episode" in infos:
            returns.extend(infos["episode"]["r"][infos["_episode"]])

        if learns and len(replay) >= WARM_UP:
            batch = replay.sample(128, n_step=3, gamma=GAMMA, device="cpu")
            with torch.no_grad():
                best = q(batch["new_obs"]).argmax(1, keepdim=True)
                later = target(batch["new_obs"]).gather(1, best)[:, 0] * ~batch["terminateds"]
                goal = batch["rewards"] + GAMMA ** batch["n_step"] * later
            value = q(batch["obs"]).gather(1, batch["actions"][:, None])[:, 0]
            losses = nn.functional.huber_loss(value, goal, reduction="none")
            optimizer.zero_grad()
            (batch["weights"] * losses).mean().backward()
            optimizer.step()
            replay.update_priorities(batch["batch_indexes"], value - goal)
        if turn % 100 == 0:
            target.load_state_dict(q.state_dict())
        if turn % 500 == 0:
            yield turn * ENVS, float(np.mean(returns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500_000, help="it stops sooner at 400")
    arguments, start = parser.parse_args(), time.monotonic()
    for steps, mean in train(arguments.seed, arguments.steps):
        print(f"{time.monotonic() - start:4.0f} s  {steps:>7,} steps  mean return {mean:.0f}")
        if mean >= 400:
            break


if __name__ == "__main__":
    main()
