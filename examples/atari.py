"""DQN on Pong, with room for a million steps.

The env gives stacks of four frames. The buffer stores each frame once, and compresses it.
"""

from examples import local_ray

import argparse

import ale_py
import gymnasium as gym

from rllib_mabuffers import DQNConfig


def make_env(game: str) -> gym.Env:
    """Stacks of four grey frames of 84x84 bytes, and rewards of -1, 0 or 1."""
    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(gym.wrappers.ClipReward(env, -1, 1), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--steps", type=int, default=2_000_000)
    parser.add_argument("--warm-up", type=int, default=20_000, help="steps before it learns")
    parser.add_argument("--gpus", type=int, choices=[0, 1], default=0)
    args = parser.parse_args()

    local_ray.start()
    network = {
        "conv_filters": [[32, 8, 4], [64, 4, 2], [64, 3, 2]],
        "head_fcnet_hiddens": [512],
        "head_fcnet_activation": "relu",
    }
    replay = {"capacity": 1_000_000, "frame_stack": 4, "compress": True, "alpha": 0.5}
    algo = (
        DQNConfig()
        .environment(make_env, env_config={"game": args.game})
        .env_runners(rollout_fragment_length=4)
        .learners(num_gpus_per_learner=args.gpus)
        .rl_module(model_config=network)
        .reporting(min_sample_timesteps_per_iteration=min(args.steps, 5000))
        .training(
            replay_buffer_config=replay,
            num_steps_sampled_before_learning_starts=args.warm_up,
            epsilon=[(0, 1.0), (100_000, 0.02)],
            lr=0.0001,
            n_step=3,
            train_batch_size_per_learner=32,
            target_network_update_freq=2000,
        )
        .debugging(seed=0)
        .build_algo()
    )
    steps = 0
    while steps < args.steps:
        result = algo.train()
        steps = result["num_env_steps_sampled_lifetime"]
        mean = result["env_runners"].get("episode_return_mean", float("nan"))
        held = result["replay_buffer"]["policies"]["default_policy"]
        size = held["bytes"] / held["num_entries"]
        print(f"{steps:>9,.0f} steps  mean return {mean:.1f}  {size:,.0f} bytes a step", flush=True)
    algo.stop()


if __name__ == "__main__":
    main()
