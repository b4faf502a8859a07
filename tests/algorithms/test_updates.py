"""Where RLlib's DQN learner is right, ours gives the same weights."""

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms import dqn
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_mabuffers import DQNConfig, SACConfig

from ..batches.helpers import P
from ..collect.helpers import LSTM
from .helpers import Counting, Strict, brief, trained, two_policies
from .teams import squad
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


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize(
    "config",
    [
        lambda: two_policies(brief(DQNConfig(), Counting)).training(grad_clip=0.1, tau=0.5),
        lambda: brief(DQNConfig(), Strict).training(num_atoms=5, lr=[[0, 0.1], [60, 0.01]]),
        lambda: brief(DQNConfig(), "CartPole-v1").rl_module(model_config=LSTM),
        lambda: brief(SACConfig(), "Pendulum-v1").training(training_intensity=64),
        squad,
    ],
    ids=["policies", "masks", "recurrent", "SAC", "QMIX"],
)
def test_the_lean_update_and_rllibs_give_the_same_weights_priorities_and_figures(config):
    def after_training(is_lean):
        own = config().training(target_network_update_freq=10)
        if not is_lean:
            own.training(learner_class=type("Own", (own.learner_class,), {"__module__": __name__}))
        with trained(own, 2) as (algo, result):
            assert (algo._lean_learner is not None) == is_lean
            buffer = algo.local_replay_buffer
            priorities = [buffer.priorities(module) for module in buffer.get_module_ids()]
            figures = {
                (key, name): value
                for key, by_name in result["learners"].items()
                for name, value in by_name.items()
                if "loss" in name or name.startswith(("qf_", "td_", "alpha_v", "gradients"))
            }
            return (algo.learner_group.get_weights(), priorities), figures

    (lean, figures), (rllibs, their_figures) = map(after_training, (True, False))
    tree.map_structure(np.testing.assert_array_equal, lean, rllibs)
    assert len(figures) >= 6
    assert figures == pytest.approx(their_figures, rel=1e-4)
