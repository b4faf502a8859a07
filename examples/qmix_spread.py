"""QMIX on simple_spread, with the env's global state: three agents cover three landmarks."""

from examples import local_ray

import argparse
from typing import Any

from mpe2 import simple_spread_v4

from rllib_mabuffers import DQNConfig, QMIXConfig


def with_settings(config: DQNConfig, seed: int) -> Any:
    """One network for all agents, and settings that suit this env."""
    network = {"fcnet_hiddens": [128, 128], "fcnet_activation": "relu", "head_fcnet_hiddens": []}
    return (
        config.environment(simple_spread_v4.parallel_env)
        .env_runners(rollout_fragment_length=5)
        .rl_module(model_config=network)
        .debugging(seed=seed)
        .training(
            gamma=0.9,
            lr=0.001,
            n_step=3,
            train_batch_size_per_learner=256,
            target_network_update_freq=250,
            epsilon=[(0, 1.0), (10_000, 0.05)],
            replay_buffer_config={"capacity": 100_000},
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixer", choices=["qmix", "vdn"], default="qmix")
    parser.add_argument("--iterations", type=int, default=50, help="of 1,000 env steps each")
    arguments = parser.parse_args()

    local_ray.start()
    config = QMIXConfig().training(mixer=arguments.mixer)
    algo = with_settings(config, seed=0).build_algo()
    for _ in range(arguments.iterations):
        runners = algo.train()["env_runners"]
        steps, mean = runners["num_env_steps_sampled_lifetime"], runners["episode_return_mean"]
        print(f"{steps:>7,.0f} steps  mean return {mean:.1f}", flush=True)
    algo.stop()


if __name__ == "__main__":
    main()
