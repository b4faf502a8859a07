"""Multi-agent DQN on PettingZoo's simple_spread: three agents learn to cover three landmarks."""

from examples import local_ray

import argparse

from mpe2 import simple_spread_v4
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=30, help="of 1,000 env steps each")
    iterations = parser.parse_args().iterations

    local_ray.start()
    tune.register_env("spread", lambda _: ParallelPettingZooEnv(simple_spread_v4.parallel_env()))
    algo = (
        DQNConfig()
        .environment("spread")
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .env_runners(rollout_fragment_length=5)
        .debugging(seed=0)
        .training(
            gamma=0.9,
            train_batch_size=128,
            model={"fcnet_hiddens": [64, 64]},
            replay_buffer_config={
                "type": MultiAgentPrioritizedReplayBuffer,
                "capacity": 100_000,
                "min_sample_size": 128,
            },
        )
        .build_algo()
    )
    for _ in range(iterations):
        result = algo.train()
        steps, mean = result["num_env_steps_sampled"], result["env_runners"]["episode_return_mean"]
        print(f"{steps:>7,} steps  mean return {mean:.1f}")
    algo.stop()


if __name__ == "__main__":
    main()
