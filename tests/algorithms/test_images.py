"""Observations of bytes, other integers or two axes, which RLlib's networks cannot read."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rllib_mabuffers import DQNConfig, SACConfig
from rllib_mabuffers.compat.versions import RAY

from ..batches.helpers import P
from .helpers import MASK, brief, trained
from .test_masks import SMALL, learner_of

FILTERS = {"conv_filters": [[4, 2, 1]]}


def of_bytes(*shape, high=255):
    return spaces.Box(0, high, shape, np.uint8, seed=0)


class Shows(gym.Env):
    def __init__(self, config):
        self.observation_space, self.action_space = config["seen"], config["actions"]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize(
    ("space", "model", "as_floats"),
    [
        (of_bytes(5, 6, 3), FILTERS, lambda seen: seen / 255),
        (of_bytes(4, 5, 6), FILTERS, lambda seen: seen.transpose(0, 2, 3, 1) / 255),
        (of_bytes(4, 42, 42), {}, lambda seen: seen.transpose(0, 2, 3, 1) / 255),
        (of_bytes(2, 5, 6), {}, lambda seen: seen.reshape(2, -1) / 255),
        (of_bytes(8), {}, lambda seen: seen / 255),
        (of_bytes(3, 3, 2, high=1), FILTERS, lambda seen: seen),
        (spaces.Box(-9, 9, (3,), np.int64, seed=0), {}, lambda seen: seen),
        (spaces.Box(-9, 9, (3, 2), seed=0), {}, lambda seen: seen.reshape(2, -1)),
    ],
)
def test_values_are_those_of_rllibs_networks_on_floats(space, model, as_floats):
    seen = np.stack([space.sample(), space.sample()])
    floats = np.float32(as_floats(seen))
    ours = learner_of(DQNConfig(), space, **model).module[P]
    plain = learner_of(DQNConfig(), spaces.Box(-9, 9, floats.shape[1:]), **model).module[P]
    plain.set_state(ours.get_state())
    torch.testing.assert_close(
        ours.compute_q_values({"obs": torch.tensor(seen)})["qf_preds"],
        plain.compute_q_values({"obs": torch.tensor(floats)})["qf_preds"],
    )
    np.testing.assert_allclose(ours.catalog.network_input(seen), floats, 1e-6)


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize(
    ("kind", "seen", "actions", "model"),
    [
        (DQNConfig, of_bytes(4, 5, 6), spaces.Discrete(2), FILTERS),
        (DQNConfig, of_bytes(4, 5, 6), spaces.Discrete(2), FILTERS | {"use_lstm": True}),
        pytest.param(
            *(SACConfig, of_bytes(4, 5, 6), spaces.Discrete(2), FILTERS),
            marks=pytest.mark.skipif(RAY < (2, 61), reason="older RLlib's critics refuse images"),
        ),
        (SACConfig, of_bytes(8), spaces.Box(-1, 1, (1,)), {}),
    ],
)
def test_a_run_learns_from_bytes_and_stores_them_as_they_are(kind, seen, actions, model):
    config = brief(kind(), Shows).rl_module(model_config=SMALL | model)
    with trained(config.environment(env_config={"seen": seen, "actions": actions})) as (
        algo,
        result,
    ):
        assert np.isfinite(result["learners"][P]["total_loss"])
        assert algo.local_replay_buffer.sample_batch(4)[P]["obs"].dtype == np.uint8


@pytest.mark.usefixtures("ray_running")
def test_a_run_of_release_0_2_keeps_its_unscaled_images():
    seen = spaces.Dict(action_mask=MASK, image=of_bytes(4, 5, 6))
    config = brief(DQNConfig(), Shows).rl_module(model_config=SMALL | FILTERS)
    config.environment(env_config={"seen": seen, "actions": spaces.Discrete(4)})
    with trained(config.with_model_version(1)) as (old, _), trained(config) as (new, _):
        new.set_state(old.get_state())
        one = seen.sample()
        assert (new.get_module().catalog.network_input(one) == one["image"]).all()
