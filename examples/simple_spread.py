"""Multi-agent DQN on PettingZoo's simple_spread: three agents learn to cover three landmarks."""

from examples import local_ray

import argparse

from mpe2 import simple_spread_v4
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from rllib_mabuffers import DQNConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=30, help="of 1,000 env steps each")
    iterations = parser.parse_args().iterations

    local_ray.start()
    algo = (
        DQNConfig()
        .environment(simple_spread_v4.parallel_env)
        .env_runners(rollout_fragment_length=5)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="relu"))
        .debugging(seed=0)
        .training(
            gamma=0.9,
            lr=0.001,
            n_step=3,
            train_batch_size=256,
            replay_buffer_config={"capacity": 100_000},
        )
        .build_algo()
    )
    for _ in range(iterations):
        runners = algo.train()["env_runners"]
        steps, mean = runners["num_env_steps_sampled_lifetime"], runners["episode_return_mean"]
        print(f"{steps:>7,.0f} steps  mean return {mean:.1f}")
    algo.stop()


if __name__ == "__main__":
    main()
