"""RLlib's own old-stack DQN on our prioritized buffer, until CartPole-v1's mean return is 150."""

from examples import local_ray

import time

from ray.rllib.algorithms.dqn import DQNConfig

from .common.report import begin

TARGET, STEP_LIMIT = 150, 100_000


def main() -> None:
    begin(__doc__)
    local_ray.start()
    algo = (
        DQNConfig()
        .environment("CartPole-v1")
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .env_runners(rollout_fragment_length=4)
        .debugging(seed=0)
        .training(
            n_step=3,
            train_batch_size=64,
            model={"fcnet_hiddens": [64]},
            replay_buffer_config={
                "type": "rllib_mabuffers.MultiAgentPrioritizedReplayBuffer",
                "capacity": 50_000,
                "min_sample_size": 64,
            },
        )
        .build_algo()
    )
    start, steps, mean = time.perf_counter(), 0, 0.0
    while not mean >= TARGET and steps < STEP_LIMIT:
        result = algo.train()
        steps, mean = result["num_env_steps_sampled"], result["env_runners"]["episode_return_mean"]
        print(f"{steps:>7,} steps {time.perf_counter() - start:5.0f} s  mean return {mean:.1f}")
    algo.stop()


if __name__ == "__main__":
    main()
