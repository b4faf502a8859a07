"""QMIX on simple_spread, with the env's global state: three agents cover three landmarks."""

from examples import local_ray

import argparse
from typing import Any

import gymnasium as gym
from mpe2 import simple_spread_v4
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_mabuffers import DQNConfig, QMIXConfig


class SpreadWithState(MultiAgentEnv):
    """Each observation is a Dict of the agent's own `obs` and the env's `state`."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.env = env = simple_spread_v4.parallel_env()
        self.agents = self.possible_agents = list(env.possible_agents)
        self.action_spaces = {agent: env.action_space(agent) for agent in self.agents}
        self.observation_spaces = {
            agent: gym.spaces.Dict(obs=env.observation_space(agent), state=env.state_space)
            for agent in self.agents
        }

    def with_state(self, observations: dict[str, Any]) -> dict[str, Any]:
        state = self.env.state()
        return {agent: {"obs": obs, "state": state} for agent, obs in observations.items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, infos = self.env.reset(seed=seed)
        return self.with_state(observations), infos

    def step(self, actions: dict[str, int]) -> Any:
        observations, rewards, *flags, infos = self.env.step(actions)
        terminateds, truncateds = (own | {"__all__": all(own.values())} for own in flags)
        return self.with_state(observations), rewards, terminateds, truncateds, infos


def with_settings(config: DQNConfig, seed: int) -> Any:
    """One network for all agents, and settings that suit this env."""
    network = {"fcnet_hiddens": [128, 128], "fcnet_activation": "relu", "head_fcnet_hiddens": []}
    return (
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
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
    config = QMIXConfig().environment(SpreadWithState).training(mixer=arguments.mixer)
    algo = with_settings(config, seed=0).build_algo()
    for _ in range(arguments.iterations):
        runners = algo.train()["env_runners"]
        steps, mean = runners["num_env_steps_sampled_lifetime"], runners["episode_return_mean"]
        print(f"{steps:>7,.0f} steps  mean return {mean:.1f}", flush=True)
    algo.stop()


if __name__ == "__main__":
    main()
