"""Trains two DQN agents on CartPole for a minute, on prioritized replay."""

from examples import local_ray

import argparse
import time

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from tqdm import tqdm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    seconds = parser.parse_args().seconds

    local_ray.start()
    algo = (
        DQNConfig()
        .environment(MultiAgentCartPole, env_config={"num_agents": 2})
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}")
        .env_runners(rollout_fragment_length=4)
        .reporting(min_sample_timesteps_per_iteration=200)
        .debugging(seed=0)
        .training(
            n_step=3,
            train_batch_size=64,
            model={"fcnet_hiddens": [64]},
            replay_buffer_config={
                "type": "rllib_mabuffers.MultiAgentPrioritizedReplayBuffer",
                "min_sample_size": 64,
            },
        )
        .build_algo()
    )
    returns, start = [], time.monotonic()
    with tqdm(total=seconds, bar_format="training {bar} {n}/{total} s{postfix}") as bar:
        while bar.n < seconds:
            returns.append(algo.train()["env_runners"]["policy_reward_mean"])
            bar.set_postfix(returns[-1], refresh=False)
            bar.update(min(seconds, int(time.monotonic() - start)) - bar.n)
    algo.stop()

    stats = algo.local_replay_buffer.stats(debug=True)
    for policy in sorted(returns[-1]):
        print(f"\n{policy}: mean return {returns[0][policy]:.1f} -> {returns[-1][policy]:.1f}")
        for name, value in stats[f"policy_{policy}"].items():
            print(f"  {name:<20} {value:,.6g}")


if __name__ == "__main__":
    main()
