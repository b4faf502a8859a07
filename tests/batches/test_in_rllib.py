"""The batch buffers inside RLlib's own old-stack algorithms."""

import numpy as np
import pytest
import yaml
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer, MultiAgentReplayBuffer

from .helpers import CLASSES, P

pytestmark = pytest.mark.usefixtures("ray_running")

YAML = """
env: CartPole-v1
enable_rl_module_and_learner: false
enable_env_runner_and_connector_v2: false
num_steps_sampled_before_learning_starts: 20
min_sample_timesteps_per_iteration: 40
replay_buffer_config:
  type: rllib_mabuffers.MultiAgentPrioritizedReplayBuffer
  capacity: 1e3
  prioritized_replay_eps: 1e-6
"""


def old_stack(config, env, **buffer):
    return (
        config.environment(env)
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .reporting(min_sample_timesteps_per_iteration=40, min_time_s_per_iteration=0)
        .debugging(seed=0)
        .training(
            num_steps_sampled_before_learning_starts=20,
            train_batch_size=16,
            train_batch_size_per_learner=16,
            replay_buffer_config={"capacity": 1000, "min_sample_size": 16, **buffer},
        )
    )


@pytest.mark.parametrize("as_string", [False, True])
@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(
    ("config", "env"), [(DQNConfig, "CartPole-v1"), (SACConfig, "Pendulum-v1")]
)
def test_trains(config, env, kind, as_string):
    spelled = f"rllib_mabuffers.{kind.__name__}" if as_string else kind
    algo = old_stack(config(), env, type=spelled).build_algo()
    result = algo.train()
    algo.stop()
    buffer = algo.local_replay_buffer
    assert type(buffer) is kind
    assert result["num_env_steps_trained"] == 16 * (len(buffer) - 20) > 0
    assert (buffer.priorities(P) != 1).any() == (kind is not MultiAgentReplayBuffer)


@pytest.mark.parametrize(
    "buffer",
    [
        {"type": MultiAgentPrioritizedReplayBuffer},
        {"type": MultiAgentReplayBuffer, "replay_mode": "lockstep"},
    ],
)
def test_multi_agent_training_and_checkpoints(buffer, tmp_path):
    config = (
        old_stack(DQNConfig(), MultiAgentCartPole, **buffer)
        .environment(env_config={"num_agents": 2})
        .env_runners(compress_observations=True)
        .multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}")
        .training(store_buffer_in_checkpoints=True, n_step=3)
    )
    algo = config.build_algo()
    assert algo.train()["info"]["learner"].keys() == {"p0", "p1"}
    algo.save(str(tmp_path))
    algo.stop()
    restored = Algorithm.from_checkpoint(str(tmp_path))
    restored.stop()
    assert restored.local_replay_buffer.get_state() == algo.local_replay_buffer.get_state()
    assert restored.local_replay_buffer.sample(50)["p0"]["obs"].dtype == np.float32


def test_from_yaml_as_a_dict():
    algo = DQN(config=yaml.safe_load(YAML))
    assert algo.train()["num_env_steps_trained"] > 0
    algo.stop()
    assert algo.local_replay_buffer.capacity == 1000


@pytest.mark.slow
def test_a_tune_grid_over_classes_and_strings(tmp_path):
    space = yaml.safe_load(YAML)
    kinds = [MultiAgentReplayBuffer, "rllib_mabuffers.MultiAgentMixInReplayBuffer"]
    space["replay_buffer_config"] |= {"type": tune.grid_search(kinds), "min_sample_size": 32}
    run = tune.RunConfig(stop={"training_iteration": 1}, storage_path=str(tmp_path), verbose=0)
    results = tune.Tuner("DQN", param_space=space, run_config=run).fit()
    assert [result.metrics["num_env_steps_trained"] for result in results] == [640, 640]
