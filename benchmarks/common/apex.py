"""RLlib's tuned Ape-X settings for CartPole-v1, which both Ray 2.8.1 and this package read."""

NUM_CPUS = 5

CARTPOLE = {
    "env": "CartPole-v1",
    "framework": "torch",
    "num_workers": 3,
    "num_gpus": 0,
    "optimizer": {"num_replay_buffer_shards": 2},
    "replay_buffer_config": {"type": "MultiAgentPrioritizedReplayBuffer", "capacity": 20_000},
    "num_steps_sampled_before_learning_starts": 1000,
    "target_network_update_freq": 500,
    "training_intensity": 4,
    "min_time_s_per_iteration": 5,
    "min_sample_timesteps_per_iteration": 1000,
}


def steps(result: dict) -> tuple[int, int]:
    """The env steps (sampled, trained) so far, from a result of either Ray."""
    if "env_runners" not in result:
        return result["num_env_steps_sampled"], result["num_env_steps_trained"]
    learned = result.get("learners", {}).get("__all_modules__", {})
    sampled = result["num_env_steps_sampled_lifetime"]
    return int(sampled), int(learned.get("num_env_steps_trained_lifetime", 0))
