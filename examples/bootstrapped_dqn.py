"""Bootstrapped DQN on CartPole-v1, written against rlkit's replay interface.

Each member of the ensemble learns from its own part of the replay, which the buffer's masks mark.
One member plays each training episode, and all of them vote in evaluation.

    python -m examples.bootstrapped_dqn
"""

import argparse
import copy
import itertools

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rllib_mabuffers import EnsembleReplayBuffer

MEMBERS = 5
GAMMA = 0.99
LEARNING_RATE = 1e-3
WARM_UP = 1_000
TARGET_PERIOD = 100
SCALE = torch.tensor([1.0, 1.0, 0.1, 1.0])  # The pole's angle is small beside the other inputs.


class Ensemble(nn.Module):
    """Independent Q-networks, evaluated together: (batch, inputs) to (member, batch, action)."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in itertools.pairwise(widths):
            bound = inputs**-0.5
            self.weights.append(torch.empty(MEMBERS, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.empty(MEMBERS, 1, outputs).uniform_(-bound, bound))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        values = (observations / SCALE).expand(MEMBERS, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, values.relu() if layer else values, weight)
        return values


@torch.no_grad()
def act(network: Ensemble, observation: np.ndarray, member: int | None) -> int:
    """One member's best action, or without a member the majority's."""
    choices = network(torch.from_numpy(observation)[None])[:, 0].argmax(1)
    return int(choices.mode().values if member is None else choices[member])


def rollout(env, network, rng, member=None, epsilon=0.0) -> dict[str, list]:
    """One episode, as a path."""
    steps, done = [], False
    observation, _ = env.reset(seed=int(rng.integers(2**31)))
    while not done:
        explore = rng.random() < epsilon
        action = rng.integers(env.action_space.n) if explore else act(network, observation, member)
        following, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action, reward, following, terminated))
        observation, done = following, terminated or truncated
    keys = ("observations", "actions", "rewards", "next_observations", "terminals")
    return dict(zip(keys, map(list, zip(*steps, strict=True)), strict=True))


def masked_loss(network: Ensemble, target: Ensemble, arrays: dict[str, np.ndarray]) -> torch.Tensor:
    """The sum of the members' double-Q losses, each over the transitions that its mask has."""
    batch = {key: torch.from_numpy(values).float() for key, values in arrays.items()}
    with torch.no_grad():
        best = network(batch["next_observations"]).argmax(2, keepdim=True)
        future = target(batch["next_observations"]).gather(2, best)
        wanted = batch["rewards"] + GAMMA * (1 - batch["terminals"]) * future
    values = (network(batch["observations"]) * batch["actions"]).sum(2, keepdim=True)
    losses = (values - wanted)[..., 0] ** 2
    masks = batch["masks"].T
    return ((losses * masks).sum(1) / masks.sum(1).clamp(min=1)).sum()


def train(total_steps: int, seed: int, report_every: int = 5_000) -> None:
    torch.manual_seed(seed)
    rng, env = np.random.default_rng(seed), gym.make("CartPole-v1")
    buffer = EnsembleReplayBuffer.for_env(100_000, env, num_ensemble=MEMBERS, seed=seed)
    network = Ensemble(env.observation_space.shape[0], 64, 64, int(env.action_space.n))
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=LEARNING_RATE, fused=True)
    steps = updates = reports = 0
    print("env steps  mean return of 5 evaluation episodes")
    while steps < total_steps:
        epsilon = max(0.05, 1 - steps / (4 * WARM_UP))
        path = rollout(env, network, rng, rng.integers(MEMBERS), epsilon)
        buffer.add_path(path)
        steps += len(path["rewards"])
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * max(0.05, 1 - steps / total_steps)
        while updates < (steps - WARM_UP) // 2:
            optimizer.zero_grad()
            masked_loss(network, target, buffer.random_batch(128)).backward()
            optimizer.step()
            updates += 1
            if updates % TARGET_PERIOD == 0:
                target.load_state_dict(network.state_dict())
        if steps >= min(reports * report_every, total_steps):
            reports += 1
            returns = [sum(rollout(env, network, rng)["rewards"]) for _ in range(5)]
            print(f"{steps:9,}  {np.mean(returns):.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50_000, help="env steps to train for")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train(arguments.steps, arguments.seed)


if __name__ == "__main__":
    main()
