"""Our DQN's shortcuts around RLlib's learner change no weight."""

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner

from rllib_mabuffers import DQN, DQNConfig

from .helpers import Counting, brief, trained, two_policies


class Untrimmed(DQN):
    def _send_weights(self):
        self.env_runner_group.sync_weights(
            from_worker_or_learner_group=self.learner_group, inference_only=True
        )


class UntrimmedConfig(DQNConfig):
    def get_default_learner_class(self):
        return DQNTorchLearner


class Diverging(Counting):
    """One agent's observations become infinite, and so do its gradients."""

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        if self.count > 25:
            obs[1] = np.full(1, np.inf, np.float32)
        return obs, rewards, *rest


def weights_after(config, env):
    buffer = {"type": "MultiAgentEpisodeReplayBuffer", "seed": 0}
    with trained(two_policies(brief(config, env, **buffer)), 2) as (algo, _):
        return algo.learner_group.get_weights(), algo.env_runner.module.get_state()


@pytest.mark.parametrize(
    ("env", "schedulers"),
    [(Counting, None), (Counting, [torch.optim.lr_scheduler.ConstantLR]), (Diverging, None)],
)
def test_the_weights_are_those_without_the_trims(env, schedulers):
    configs = DQNConfig(), UntrimmedConfig(Untrimmed)
    ours, plain = (
        weights_after(config.experimental(_torch_lr_scheduler_classes=schedulers), env)
        for config in configs
    )
    tree.map_structure(np.testing.assert_array_equal, ours, plain)
    learner, runner = ours
    for name, values in runner["p0"].items():
        np.testing.assert_array_equal(values, learner["p0"][name])
