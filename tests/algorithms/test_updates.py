"""Where RLlib's DQN learner is right, ours gives the same weights."""

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms import dqn
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_mabuffers import DQNConfig

from ..batches.helpers import P
from .helpers import Counting, brief, trained, two_policies
from .test_losses import ACTIONS, PIECES, PLAIN, SMALL, Piece, learner_of, transitions


@pytest.mark.parametrize("schedulers", [None, [torch.optim.lr_scheduler.ConstantLR]])
@pytest.mark.parametrize("reward", [1.0, np.nan])
def test_the_weights_and_targets_are_those_of_rllibs_learner(schedulers, reward):
    def weights_after(config):
        config.experimental(_torch_lr_scheduler_classes=schedulers).rl_module(model_config=SMALL)
        config.training(lr=[[0, 0.1], [9, 0.01]], grad_clip=0.5, tau=0.3)
        learner = learner_of(config.training(target_network_update_freq=3), PLAIN, ACTIONS)
        learner.module[P].set_state(first.setdefault("weights", learner.module[P].get_state()))
        for step in range(8):
            own = SampleBatch(rows | {"rewards": rows["rewards"] * (reward if step == 4 else 1)})
            timesteps = {"num_env_steps_sampled_lifetime": step}
            learner.update(batch=MultiAgentBatch({P: own}, 10), timesteps=timesteps)
        return learner.module[P].get_state()

    torch.manual_seed(0)
    first, rows = {}, transitions([Piece(False, *own) for own in PIECES], 2)
    ours, theirs = map(weights_after, (DQNConfig(), dqn.DQNConfig()))
    for name, values in ours.items():
        np.testing.assert_allclose(values, theirs[name], atol=1e-5)
        assert values.ndim < 2 or (values != first["weights"][name]).any()


@pytest.mark.usefixtures("ray_running")
def test_a_local_runner_has_the_learners_weights():
    with trained(two_policies(brief(DQNConfig(), Counting)).rl_module(model_config=SMALL)) as (
        algo,
        _,
    ):
        learner = algo.learner_group.get_weights()
        for module, own in algo.env_runner.module.get_state().items():
            tree.map_structure(
                np.testing.assert_array_equal, dict(own), {n: learner[module][n] for n in own}
            )
