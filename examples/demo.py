"""Trains two DQN agents on CartPole, on prioritized replay."""

from examples import local_ray

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from tqdm import tqdm

from rllib_mabuffers import DQNConfig

STEPS = 16_000


def policy_of(agent: int, *_: Any, **__: Any) -> str:
    return f"p{agent}"


def with_settings(config: Any, seed: int) -> Any:
    """The env and the settings, which suit RLlib's `DQNConfig` as well as ours."""
    network = {"fcnet_hiddens": [128], "fcnet_activation": "relu", "head_fcnet_hiddens": [128]}
    return (
        config.environment(MultiAgentCartPole, env_config={"num_agents": 2})
        .multi_agent(policies=["p0", "p1"], policy_mapping_fn=policy_of)
        .env_runners(rollout_fragment_length=16)
        .rl_module(model_config=network)
        .reporting(
            min_sample_timesteps_per_iteration=800,
            min_time_s_per_iteration=0,
            metrics_num_episodes_for_smoothing=10,
        )
        .debugging(seed=seed)
        .training(
            n_step=3,
            lr=0.002,
            td_error_loss_fn="mse",
            train_batch_size=128,
            target_network_update_freq=200,
            epsilon=[(0, 1.0), (4000, 0.05)],
        )
    )


def random_return(seed: int, episodes: int = 500) -> float:
    """The mean return of an agent that moves at random."""
    env, rng, total = gym.make("CartPole-v1"), np.random.default_rng(seed), 0.0
    for episode in range(episodes):
        env.reset(seed=seed * episodes + episode)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(rng.integers(2))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    local_ray.start()
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    algo, returns = with_settings(DQNConfig(), args.seed).build_algo(), {}
    with tqdm(total=args.steps, desc="training", unit=" steps") as bar:
        while bar.n < args.steps:
            result = algo.train()
            returns = result["env_runners"].get("module_episode_returns_mean", returns)
            bar.set_postfix(returns, refresh=False)
            bar.update(min(args.steps, int(result["num_env_steps_sampled_lifetime"])) - bar.n)
    algo.stop()

    print(f"\nrandom play: mean return {random_return(args.seed):.0f}")
    for policy, mean in sorted(returns.items()):
        print(f"{policy}: mean return {mean:.0f}")
    print()


if __name__ == "__main__":
    main()
