"""R2D2 balances a pole whose speed it cannot see, so it has to remember where the pole was.

python -m examples.r2d2_cartpole
"""

from examples import local_ray

import argparse

import gymnasium as gym
import numpy as np

from rllib_mabuffers import R2D2Config

GOAL = 475
BATCH = 640
STEPS = 400_000


def without_velocities() -> gym.Env:
    """CartPole, with the cart's position and the pole's angle as shares of their limits."""
    limits = np.array([2.4, 0.21], np.float32)
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda seen: seen[::2] / limits, gym.spaces.Box(-2, 2, (2,))
    )


def r2d2_config() -> R2D2Config:
    """The defaults are for billions of Atari frames. These settings are for minutes on a laptop."""
    network = {"fcnet_hiddens": [64], "fcnet_activation": "relu", "head_fcnet_hiddens": [64]}
    return (
        R2D2Config()
        .environment(without_velocities)
        .env_runners(num_env_runners=2, num_envs_per_env_runner=16, rollout_fragment_length=20)
        .rl_module(model_config=network | {"lstm_cell_size": 64, "max_seq_len": 24})
        .training(
            burn_in_len=4,
            train_batch_size=BATCH,
            training_intensity=8,
            target_network_update_freq=25 * BATCH,
            lr=[[0, 2e-3], [STEPS, 5e-5]],
            num_steps_sampled_before_learning_starts=2000,
            replay_buffer_config={"capacity": 100_000},
            optimizer={"num_replay_buffer_shards": 2},
        )
        .reporting(min_sample_timesteps_per_iteration=20_000)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS, help="the most to sample")
    most = parser.parse_args().steps
    local_ray.start(num_cpus=3)
    config = r2d2_config().reporting(min_sample_timesteps_per_iteration=min(most, 20_000))
    algorithm, steps, mean = config.build_algo(), 0, 0.0
    while steps < most and not mean >= GOAL:
        result = algorithm.train()
        steps = result["num_env_steps_sampled_lifetime"]
        mean = result["env_runners"]["episode_return_mean"]
        print(f"{steps:9,.0f} steps  return {mean:.0f}")
    algorithm.stop()


if __name__ == "__main__":
    main()
