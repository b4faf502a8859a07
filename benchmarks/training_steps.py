"""Whole DQN training steps on full buffers, with RLlib's default models, beside RLlib's own."""

from examples import demo, local_ray

from typing import Any

from ray.rllib.algorithms import dqn
from ray.rllib.utils import replay_buffers

import rllib_mabuffers

from .common.measure import in_turn
from .common.report import Ratio, begin, print_table

CAPACITY, BATCH = 5000, 256


class OldStackDQN(dqn.DQN):
    """RLlib's DQN on RLlib's buffer, which it cannot build by itself."""

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        return replay_buffers.MultiAgentPrioritizedReplayBuffer(CAPACITY)


def old_stack(config: Any) -> Any:
    buffer = {"type": "MultiAgentPrioritizedReplayBuffer", "capacity": CAPACITY}
    return (
        config.environment("CartPole-v1")
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .training(replay_buffer_config=buffer)
    )


def compare(title: str, configs: dict[str, Any]) -> None:
    algos = {}
    for name, config in configs.items():
        config.training(train_batch_size=BATCH, num_steps_sampled_before_learning_starts=0)
        algos[name] = algo = config.debugging(seed=0).build_algo()
        runner, buffer = algo.env_runner, algo.local_replay_buffer
        if config.enable_env_runner_and_connector_v2:
            buffer.add(runner.sample(num_timesteps=CAPACITY))
        else:
            while len(buffer) < CAPACITY:
                buffer.add(runner.sample())
    times = in_turn({name: algo.training_step for name, algo in algos.items()}, seconds=1.5)
    rows = [[name, time / 1000, Ratio(times["RLlib"] / time)] for name, time in times.items()]
    print_table([title, "ms a step", "speed-up"], rows)
    for algo in algos.values():
        algo.stop()


def main() -> None:
    begin(__doc__)
    local_ray.start()
    names = ("RLlib", "our buffer")
    compare("3 policies", {name: demo.cartpoles(name, 3, CAPACITY) for name in names})
    configs = {"RLlib": dqn.DQNConfig(OldStackDQN), "our DQNConfig": rllib_mabuffers.DQNConfig()}
    compare("old stack, 1 policy", {name: old_stack(config) for name, config in configs.items()})


if __name__ == "__main__":
    main()
