"""QMIX as a plain PyTorch loop of EPyMARL's shape, for `team_speed` to run beside ours.

It plays an episode, and then makes one update on 32 whole episodes out of the last 5,000. The
networks take all of a batch's steps in one call, and the returns are of one step.
"""

import copy

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

BATCH, CAPACITY, LIMIT, WIDTH, EMBED, GAMMA, TARGET_PERIOD = 32, 5000, 50, 64, 32, 0.99, 50
EXPLORING = 50_000


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class Networks(nn.Module):
    def __init__(self, agents: int, seen: int, actions: int) -> None:
        super().__init__()
        state, self.ids = agents * seen, torch.eye(agents)
        first = nn.Linear(seen + agents, WIDTH)
        self.agent = nn.Sequential(first, nn.ReLU(), *two_layers(WIDTH, WIDTH, actions))
        self.w1, self.b1 = two_layers(state, WIDTH, agents * EMBED), nn.Linear(state, EMBED)
        self.w2, self.b2 = two_layers(state, WIDTH, EMBED), two_layers(state, EMBED, 1)

    def values(self, obs: Tensor) -> Tensor:
        return self.agent(torch.cat([obs, self.ids.expand(*obs.shape[:-1], -1)], -1))

    def mixed(self, values: Tensor, obs: Tensor) -> Tensor:
        state = obs.flatten(-2)
        w1 = self.w1(state).abs().unflatten(-1, (-1, EMBED))
        hidden = nn.functional.elu((values * w1).sum(-2) + self.b1(state))
        return (hidden * self.w2(state).abs()).sum(-1) + self.b2(state)[..., 0]


class PlainQMIX:
    """A trainer like those of `trainers.py`, whose `train` makes at least `steps` env steps."""

    def __init__(self, env_id: str, seed: int, steps: int) -> None:
        self.env, self.rng = gym.make(env_id, disable_env_checker=True), np.random.default_rng(seed)
        self.env.reset(seed=seed)
        agents, (seen,) = len(self.env.action_space), self.env.observation_space[0].shape
        self.choices = int(self.env.action_space[0].n)
        self.online = Networks(agents, seen, self.choices)
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), 1e-3)
        self.obs = np.zeros((CAPACITY, LIMIT + 1, agents, seen), np.float32)
        self.actions = np.zeros((CAPACITY, LIMIT, agents, 1), np.int64)
        self.rewards = np.zeros((CAPACITY, LIMIT), np.float32)
        self.lengths = np.zeros(CAPACITY, np.int64)
        self.steps, self.episodes, self._iteration = 0, 0, steps

    def train(self) -> None:
        goal = self.steps + self._iteration
        while self.steps < goal:
            self._play(self.episodes % CAPACITY)
            self.episodes += 1
            self._update()
            if self.episodes % TARGET_PERIOD == 0:
                self.target.load_state_dict(self.online.state_dict())

    def trained_weights(self) -> int:
        return sum(own.numel() for own in self.online.agent.parameters())

    def stop(self) -> None:
        self.env.close()

    @torch.no_grad()
    def _play(self, row: int) -> None:
        epsilon, t, done = max(0.05, 1 - 0.95 * self.steps / EXPLORING), 0, False
        self.obs[row, 0] = self.env.reset()[0]
        while not done:
            actions = self.online.values(torch.from_numpy(self.obs[row, t])).argmax(-1).numpy()
            explores = self.rng.random(len(actions)) < epsilon
            actions = np.where(
                explores, self.rng.integers(self.choices, size=len(actions)), actions
            )
            self.obs[row, t + 1], rewards, done, _, _ = self.env.step(actions.tolist())
            self.actions[row, t, :, 0], self.rewards[row, t] = actions, sum(rewards)
            t += 1
        self.lengths[row], self.steps = t, self.steps + t

    def _update(self) -> None:
        rows = self.rng.integers(min(self.episodes, CAPACITY), size=BATCH)
        width = self.lengths[rows].max()
        left = torch.from_numpy(self.lengths[rows, None] - np.arange(width))
        obs, actions, rewards = map(
            torch.from_numpy,
            (self.obs[rows, : width + 1], self.actions[rows, :width], self.rewards[rows, :width]),
        )
        values = self.online.values(obs)
        with torch.no_grad():
            best = self.target.values(obs[:, 1:]).gather(-1, values[:, 1:].argmax(-1, keepdim=True))
            targets = rewards + GAMMA * (left > 1) * self.target.mixed(best, obs[:, 1:])
        errors = self.online.mixed(values[:, :-1].gather(-1, actions), obs[:, :-1]) - targets
        self.optimizer.zero_grad()
        errors[left > 0].square().mean().backward()
        nn.utils.clip_grad_norm_(self.online.parameters(), 10)
        self.optimizer.step()
