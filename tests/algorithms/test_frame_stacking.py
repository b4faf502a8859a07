"""RLlib's frame-stacking connectors, with stacks that replay builds from single frames."""

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.env.multi_agent_env import make_multi_agent

from rllib_mabuffers import DQNConfig
from rllib_mabuffers.algorithms.dqn_module import DQNModule

from .helpers import brief, trained, two_policies

LENGTH, DEPTH, SHAPE = 9, 4, (2, 2, 1)


class Numbered(gym.Env):
    """Frame t of episode e is 100 e + t + 1 all over. Step t pays t."""

    observation_space, action_space = gym.spaces.Box(0, 1e4, SHAPE), gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.episode = 0

    def observe(self):
        return np.full(SHAPE, 100 * self.episode + self.t + 1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.t - 1.0, self.t == LENGTH, False, {}


class Watching(DQNModule):
    acted_on, learned_on = [], []

    def _forward_exploration(self, batch, **kwargs):
        self.acted_on.extend(batch["obs"][:, 0, 0].tolist())
        return super()._forward_exploration(batch, **kwargs)

    def _forward_train(self, batch):
        stacks = (batch[name][:, 0, 0].tolist() for name in ("obs", "new_obs"))
        self.learned_on.extend(zip(*stacks, batch["n_step"].tolist(), strict=True))
        return super()._forward_train(batch)


class Idle(ConnectorV2):
    """Any further piece makes the learner take episodes instead of columns."""

    def __call__(self, *, batch, **_):
        return batch


def stack_ending_with(frame):
    return [frame - back if back < frame % 100 else 0 for back in reversed(range(DEPTH))]


@pytest.mark.parametrize(
    ("agents", "others", "capacity"),
    [(1, [], 1000), (1, [Idle()], 25), (2, [], 25), (2, [Idle()], 1000)],
)
def test_the_learner_gets_the_stacks_that_the_agent_saw(agents, others, capacity):
    options = {"num_frames": DEPTH, "multi_agent": agents > 1}
    config = (
        brief(DQNConfig(), Numbered, capacity=capacity)
        .env_runners(
            env_to_module_connector=lambda *_: FrameStackingEnvToModule(**options),
            rollout_fragment_length=3,
        )
        .training(learner_connector=lambda *_: [FrameStackingLearner(**options), *others], n_step=3)
    )
    if agents > 1:
        env = make_multi_agent(Numbered)
        config = two_policies(config.environment(env, env_config={"num_agents": agents}))
    config.rl_module(model_config={"conv_filters": [[2, 2, 1]], "head_fcnet_hiddens": [8]})
    spec = config.get_default_rl_module_spec()
    spec.module_class = Watching
    Watching.acted_on.clear()
    Watching.learned_on.clear()
    with trained(config.rl_module(rl_module_spec=spec), 2) as (algo, _):
        held = algo.local_replay_buffer.sample(1)[0]
    assert held.get_observations(0).shape == SHAPE
    assert all(stack == stack_ending_with(stack[-1]) for stack in Watching.acted_on)
    assert {obs[-1] % 100 for obs, _, _ in Watching.learned_on} == set(range(1, LENGTH + 1))
    assert max(steps for *_, steps in Watching.learned_on) == 3
    for obs, new_obs, steps in Watching.learned_on:
        assert obs in Watching.acted_on
        assert new_obs == stack_ending_with(obs[-1] + steps)
