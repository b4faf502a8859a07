"""The three ways to run DQN that the training benchmarks compare."""

from examples import local_ray  # noqa: F401

from typing import Any

from ray.rllib.algorithms import dqn
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

import rllib_mabuffers

BUFFER = "MultiAgentPrioritizedEpisodeReplayBuffer"
SETUPS = {
    "RLlib": (dqn.DQNConfig, BUFFER),
    "our buffer": (dqn.DQNConfig, f"rllib_mabuffers.{BUFFER}"),
    "our DQNConfig": (rllib_mabuffers.DQNConfig, BUFFER),
}


def prioritized(setup: str, capacity: int) -> Any:
    config, kind = SETUPS[setup]
    buffer = {"type": kind, "capacity": capacity, "alpha": 0.6, "beta": 0.4}
    return config().training(replay_buffer_config=buffer)


def multi_agent_cartpole(setup: str, agents: int, capacity: int) -> Any:
    return (
        prioritized(setup, capacity)
        .environment(MultiAgentCartPole, env_config={"num_agents": agents})
        .multi_agent(
            policies={f"p{agent}" for agent in range(agents)},
            policy_mapping_fn=lambda agent, *_, **__: f"p{agent}",
        )
    )
