import contextlib
import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils.metrics import TD_ERROR_KEY

from rllib_mabuffers.compat.versions import RAY

# How RLlib's learners log their TD errors.
SERIES = {"reduce": "item_series"} if RAY >= (2, 53) else {"reduce": None, "clear_on_reduce": True}
MASK = spaces.MultiBinary(4)
SPACE = spaces.Dict(action_mask=MASK, obs=spaces.Box(0, 1, (2,)), state=spaces.Box(0, 1, (5,)))


class Counting(MultiAgentEnv):
    """Two agents for 7 steps. Each step's reward is one more than the last, and at least 2."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [0, 1]
        box = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.observation_spaces = dict.fromkeys(self.agents, box)
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))
        self.count = 2

    def observe(self):
        return {agent: np.array([self.count], np.float32) for agent in self.agents}

    def reset(self, *, seed=None, options=None):
        self.left = 7
        return self.observe(), {}

    def step(self, actions):
        rewards = dict.fromkeys(self.agents, float(self.count))
        self.count, self.left = self.count + 1, self.left - 1
        return self.observe(), rewards, {"__all__": not self.left}, {"__all__": False}, {}


class Turns(MultiAgentEnv):
    """Two players alternate for 6 moves. Each move pays the mover 1 and the other 10."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [0, 1]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(0, 9, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return {0: np.zeros(1, np.float32)}, {}

    def step(self, actions):
        (mover,) = actions
        self.moves += 1
        over = self.moves == 6
        obs = {a: np.full(1, self.moves, np.float32) for a in self.agents if over or a != mover}
        return obs, {mover: 1.0, 1 - mover: 10.0}, {"__all__": over}, {"__all__": False}, {}


class Strict(gym.Env):
    """Allows one or two of four actions and raises on the others. None is allowed at the end."""

    observation_space, action_space = SPACE, spaces.Discrete(4)

    def __init__(self, config=None):
        self.taken = set()

    def observe(self):
        self.mask = np.zeros(4, np.int8)
        self.mask[self.np_random.integers(4, size=2)] = self.left > 0
        seen = self.np_random.random(7, np.float32)
        return {"action_mask": self.mask, "obs": seen[:2], "state": seen[2:]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self.observe(), {}

    def step(self, action):
        assert self.mask[action], "an illegal action"
        self.left -= 1
        return self.observe(), 1.0, False, not self.left, {}


class EchoLearner(DQNTorchLearner):
    """Reports each row's reward as its TD error, so that a priority shows where it landed."""

    def compute_loss_for_module(self, *, module_id, batch, **kwargs):
        loss = super().compute_loss_for_module(module_id=module_id, batch=batch, **kwargs)
        self.metrics.delete((module_id, TD_ERROR_KEY))
        self.metrics.log_value((module_id, TD_ERROR_KEY), batch["rewards"], **SERIES)
        return loss


def oldest_rewards(buffer, policy):
    """Those of the first 20 rows of a `Counting` env."""
    first = buffer.sample_batch(2000)[policy]["rewards"].min()
    return np.arange(first, first + 20)


def brief(config, env, **buffer):
    """A few small updates."""
    config = (
        config.environment(env)
        .reporting(min_sample_timesteps_per_iteration=30, min_time_s_per_iteration=0)
        .debugging(seed=0, log_sys_usage=False)  # Its thread takes half a second to stop.
        .training(
            num_steps_sampled_before_learning_starts=20,
            train_batch_size=32,
            train_batch_size_per_learner=32,
        )
    )
    return config.training(replay_buffer_config=buffer) if buffer else config


def two_policies(config):
    return config.multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}"
    )


def old_stack(config):
    return config.api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )


@contextlib.contextmanager
def trained(config, iterations=1):
    """(algorithm, last result)."""
    algo = config.build_algo()
    try:
        *_, result = (algo.train() for _ in itertools.repeat(None, iterations))
        yield algo, result
    finally:
        algo.stop()
