"""The steps that Ape-X needs to learn CartPole, on RLlib's tuned settings."""

from examples import local_ray

import time

from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

from rllib_mabuffers import ApexDQNConfig

from .common.apex import CARTPOLE, NUM_CPUS, steps
from .common.report import begin, print_table

GOAL = 150  # For each agent.


def learn(agents: int, seed: int, limit: int) -> list:
    config = ApexDQNConfig().update_from_dict(CARTPOLE).debugging(seed=seed)
    if agents > 1:
        config.environment(MultiAgentCartPole, env_config={"num_agents": agents}).multi_agent(
            policies={f"p{agent}" for agent in range(agents)},
            policy_mapping_fn=lambda agent, *_, **__: f"p{agent}",
        )
    algorithm, start = config.build_algo(), time.perf_counter()
    mean = sampled = 0
    while not mean >= GOAL * agents and sampled < limit:
        result = algorithm.train()
        mean, sampled = result["env_runners"].get("episode_return_mean", 0), steps(result)[0]
    seconds = time.perf_counter() - start
    algorithm.stop()
    reached = "yes" if mean >= GOAL * agents and sampled <= limit else "no"
    return [agents, seed, GOAL * agents, reached, float(mean), f"{sampled:,}", seconds]


def main() -> None:
    args = begin(
        __doc__,
        seeds={"type": int, "nargs": "*", "default": [0, 1, 2]},
        multi_agent_seeds={"type": int, "nargs": "*", "default": [0]},
        steps={"type": int, "default": 250_000, "help": "the most for each run"},
    )
    local_ray.start(num_cpus=NUM_CPUS, log_to_driver=False)
    runs = [(1, seed) for seed in args.seeds] + [(2, seed) for seed in args.multi_agent_seeds]
    print_table(
        ["agents", "seed", "goal", "reached", "mean return", "env steps", "seconds"],
        [learn(agents, seed, args.steps) for agents, seed in runs],
    )


if __name__ == "__main__":
    main()
