"""Trains two DQN agents on CartPole for a minute, on prioritized replay."""

from examples import local_ray

import argparse
import time

import torch
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from tqdm import tqdm

from rllib_mabuffers import DQNConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    seconds = parser.parse_args().seconds

    local_ray.start()
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    algo = (
        DQNConfig()
        .environment(MultiAgentCartPole, env_config={"num_agents": 2})
        .multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}")
        .env_runners(rollout_fragment_length=8)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64]))
        .reporting(min_sample_timesteps_per_iteration=200, metrics_num_episodes_for_smoothing=20)
        .debugging(seed=0)
        .training(
            n_step=3,
            lr=0.002,
            train_batch_size=128,
            target_network_update_freq=200,
            epsilon=[(0, 1.0), (3000, 0.05)],
        )
        .build_algo()
    )
    returns, start = [], time.monotonic()
    with tqdm(total=seconds, bar_format="training {bar} {n}/{total} s{postfix}") as bar:
        while bar.n < seconds:
            if means := algo.train()["env_runners"].get("module_episode_returns_mean"):
                returns.append(means)
                bar.set_postfix(means, refresh=False)
            bar.update(min(seconds, int(time.monotonic() - start)) - bar.n)
    algo.stop()

    stats = algo.local_replay_buffer.stats(debug=True)
    for policy in sorted(returns[-1]):
        print(f"\n{policy}: mean return {returns[0][policy]:.1f} -> {returns[-1][policy]:.1f}")
        for name, value in stats[f"policy_{policy}"].items():
            print(f"  {name:<20} {value:{',.0f' if value >= 1000 else '.4g'}}")


if __name__ == "__main__":
    main()
