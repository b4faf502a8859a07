"""A centralised critic on simple_spread, in a plain PyTorch loop with `StepReplay`.

As in MADDPG (Lowe et al., 2017), the critic sees the global state and all agents' actions, while
each agent acts on its own observation. The agents share one policy.
"""

import argparse
import collections
import copy
from collections.abc import Iterator

import numpy as np
import torch
from mpe2 import simple_spread_v4
from torch import nn

from rllib_mabuffers import StepReplay

GAMMA, WARM_UP, TAU = 0.9, 1_000, 0.02


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
    )


class Team(nn.Module):
    def __init__(self, agents: int, obs: int, actions: int, state: int) -> None:
        super().__init__()
        self.policy, self.critic = network(obs, actions), network(state + agents * actions, 1)

    def act(self, obs: torch.Tensor) -> torch.Tensor:
        """Random one-hot actions, which have a gradient."""
        return nn.functional.gumbel_softmax(self.policy(obs), hard=True)

    def value(self, state: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.critic(torch.cat([state, actions.flatten(1)], 1))[:, 0]


def update(team: Team, target: Team, optimizer: torch.optim.Optimizer, replay: StepReplay) -> None:
    batch = replay.sample_joint(256, n_step=3, gamma=GAMMA, device="cpu")
    with torch.no_grad():
        goes_on = batch["alive"] & ~batch["terminateds"]
        later = target.value(batch["new_state"], target.act(batch["new_obs"]) * goes_on[..., None])
        discount = GAMMA ** batch["n_step"].amax(1) * goes_on.any(1)
        goal = batch["rewards"].sum(1) + discount * later
    alive = batch["alive"][..., None]
    value = team.value(batch["state"], team.act(batch["obs"]) * alive)
    size = team.policy(batch["obs"]).square().mean()  # Small logits keep the agents exploring.
    errors = team.value(batch["state"], batch["one_hot"]) - goal

    optimizer.zero_grad()
    (0.02 * size - value.mean()).backward(inputs=list(team.policy.parameters()))
    (batch["weights"] * errors.square()).mean().backward()
    optimizer.step()
    replay.update_priorities(batch["batch_indexes"], errors)
    for own, slow in zip(team.parameters(), target.parameters(), strict=True):
        slow.data.lerp_(own.data, TAU)


def train(episodes: int, seed: int = 0) -> Iterator[float]:
    """Yields the team's mean return over the last 100 episodes, after each episode."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env, returns = simple_spread_v4.parallel_env(), collections.deque(maxlen=100)
    replay = StepReplay.for_env(env, 100_000, alpha=0.6, seed=seed)
    first = env.possible_agents[0]
    sizes = env.observation_space(first).shape[0], env.action_space(first).n
    team = Team(len(env.possible_agents), *sizes, env.state_space.shape[0])
    target, optimizer = copy.deepcopy(team), torch.optim.Adam(team.parameters(), 1e-3)

    for episode in range(episodes):
        obs, _ = env.reset(seed=seed * episodes + episode)
        returns.append(0.0)
        while env.agents:
            with torch.no_grad():
                one_hot = {a: team.act(torch.from_numpy(obs[a])).numpy() for a in env.agents}
            actions, state = {a: own.argmax() for a, own in one_hot.items()}, env.state()
            new_obs, rewards, terminateds, truncateds, _ = env.step(actions)
            further = {"state": state, "new_state": env.state(), "one_hot": one_hot}
            replay.add(obs, actions, rewards, new_obs, terminateds, truncateds, **further)
            obs, returns[-1] = new_obs, returns[-1] + sum(rewards.values())
        for _ in range(8 if len(replay) >= WARM_UP else 0):
            update(team, target, optimizer, replay)
        yield float(np.mean(returns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=3000)
    for episode, mean in enumerate(train(parser.parse_args().episodes), 1):
        if episode % 100 == 0:
            print(f"{episode:>5,} episodes  mean return {mean:.1f}", flush=True)


if __name__ == "__main__":
    main()
