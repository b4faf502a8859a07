"""The two-step game of Rashid et al. (2018), where QMIX can find the return 8 and VDN only 7."""

from examples import local_ray

import itertools
from typing import Any

import gymnasium as gym
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_mabuffers import QMIXConfig

from .common.measure import in_two_processes
from .common.report import begin, print_table

MIXERS, SEEDS, STEPS = ("qmix", "vdn"), range(5), 10_000
PAYOFFS = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}


class TwoStepGame(MultiAgentEnv):
    """Agent 0's first action chooses the matrix game that both play in the second step."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.agents = self.possible_agents = [0, 1]
        seen = gym.spaces.Dict(
            stage=gym.spaces.Discrete(3), agent=gym.spaces.Discrete(2), state=gym.spaces.Discrete(3)
        )
        self.observation_spaces = dict.fromkeys(self.agents, seen)
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))

    def observe(self) -> dict[int, dict[str, int]]:
        return {a: {"stage": self.stage, "agent": a, "state": self.stage} for a in self.agents}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.stage = 0
        return self.observe(), {}

    def step(self, actions: dict[int, int]) -> Any:
        over = self.stage > 0
        reward = PAYOFFS[self.stage][actions[0]][actions[1]] if over else 0
        self.stage = self.stage or 1 + int(actions[0])
        rewards = dict.fromkeys(self.agents, reward / 2)
        return self.observe(), rewards, {"__all__": over}, {"__all__": False}, {}


def greedy_return(mixer: str, seed: int) -> float:
    """The paper's settings, except for Adam: 500 episodes of replay, 32 of them in a batch."""
    local_ray.start()
    algo = (
        QMIXConfig()
        .environment(TwoStepGame)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .env_runners(rollout_fragment_length=2)
        .rl_module(
            model_config={
                "fcnet_hiddens": [64],
                "fcnet_activation": "relu",
                "head_fcnet_hiddens": [],
            }
        )
        .training(
            mixer=mixer,
            epsilon=1.0,
            train_batch_size_per_learner=64,
            target_network_update_freq=200,
            num_steps_sampled_before_learning_starts=64,
            replay_buffer_config={"capacity": 1000, "alpha": 0},
            **{"mixing_embed_dim": 8} if mixer == "qmix" else {},
        )
        .evaluation(evaluation_interval=STEPS // 1000, evaluation_duration=1)
        .debugging(seed=seed)
        .build_algo()
    )
    for _ in range(STEPS // 1000):
        result = algo.train()
    algo.stop()
    assert result["num_env_steps_sampled_lifetime"] <= STEPS
    return float(result["evaluation"]["env_runners"]["episode_return_mean"])


def main() -> None:
    begin(__doc__)
    returns = in_two_processes(greedy_return, itertools.product(MIXERS, SEEDS))
    rows = [[mixer, *(returns[mixer, seed] for seed in SEEDS)] for mixer in MIXERS]
    print_table(["greedy return", *(f"seed {seed}" for seed in SEEDS)], rows)


if __name__ == "__main__":
    main()
