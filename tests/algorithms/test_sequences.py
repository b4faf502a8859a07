"""Recurrent modules train on every step, with the states that the agent had."""

import collections

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import make_multi_agent

from rllib_mabuffers import DQNConfig, EpisodeReplayBuffer
from rllib_mabuffers.algorithms.dqn_module import DQNModule
from rllib_mabuffers.core import Query, backend_of

from ..episodes.helpers import prioritized, team
from .helpers import brief, trained, two_policies
from .teams import SMALL, shared, squad

LSTM = SMALL | {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 6}
RLLIBS = "ray.rllib.utils.replay_buffers.EpisodeReplayBuffer"


def tiles(buffer, steps, length, burn_in, modules=("m0",)):
    with backend_of(buffer).for_learner(Query(modules, placement="even")):
        return buffer.sample_batch(
            steps, batch_length_T=length, lookback=1, min_batch_length_T=burn_in
        )


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
@pytest.mark.parametrize(("length", "burn_in"), [(8, 0), (8, 4), (5, 4), (1, 0), (40, 3)])
def test_every_step_gets_a_loss_equally_often(mode, length, burn_in):
    lives, buffer = [23, 9, 4, 1], EpisodeReplayBuffer(replay_mode=mode, seed=0)
    buffer.add(team(lives, dict.fromkeys(range(4), "m0")))
    samples = [dict(tiles(buffer, 250, length, burn_in)["m0"]) for _ in range(400)]
    rows = tree.map_structure(lambda *own: np.concatenate(own), *samples)
    counted = rows["loss_mask"] & ~rows["is_burn_in"]
    counts = collections.Counter(rows["obs"][counted].tolist())
    assert counts.keys() == {100 * agent + t for agent, n in enumerate(lives) for t in range(n)}
    expected = 100_000 / (23 if mode == "synchronized" else sum(lives))
    assert list(counts.values()) == pytest.approx([expected] * sum(lives), rel=0.12)

    first = rows["obs"][:, 0] % 100
    assert (rows["is_burn_in"].sum(1) == np.where(first > 0, burn_in, 0)).all()
    assert (rows["starts_episode"][:, 0] == (first == 0)).all()
    assert (rows["state_in"]["h"][:, 0] == first).all()
    assert ((rows["batch_indexes"] >= 0) == counted).all()
    real, last = rows["loss_mask"], rows["obs"].max(1).astype(int)
    assert (rows["obs"] == rows["obs"][:, :1] + np.arange(length))[real].all()
    assert (rows["new_obs"] == rows["obs"] + 1)[real].all()
    assert (rows["terminateds"].any(1) == (last % 100 + 1 == np.take(lives, last // 100))).all()


def test_an_episode_whose_start_is_evicted_begins_with_a_burn_in():
    buffer = prioritized(10)
    buffer.add(team([15]))
    rows = tiles(buffer, 5000, 5, 2)["m0"]
    assert (rows["is_burn_in"].sum(1) == 2).all()
    assert set(rows["obs"][rows["batch_indexes"] >= 0]) == set(range(7, 15))


def test_a_small_sample_has_about_its_size_and_synchronized_agents_share_it():
    buffer = prioritized(replay_mode="synchronized")
    buffer.add(team([50, 50]))
    for _ in range(50):
        batch = tiles(buffer, 40, 10, 2, ("m0", "m1"))
        assert (batch["m0"]["obs"] == batch["m1"]["obs"] % 100).all()
        assert 20 <= (batch["m0"]["batch_indexes"] >= 0).sum() <= 60


class Steps(gym.Env):
    """Shows its step. Its episodes have `length` steps."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.length = (config or {}).get("length", 9)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 1.0, self.t == self.length, False, {}


class Watching(DQNModule):
    """Starts from a state of ones, and notes which steps' values get a gradient."""

    trained_steps, first_states = set(), set()

    def get_initial_state(self):
        return {name: own + 1 for name, own in super().get_initial_state().items()}

    def _forward_train(self, batch):
        out, steps = super()._forward_train(batch), batch["obs"][..., 0]
        out["qf_preds"].register_hook(
            lambda gradient: self.trained_steps.update(steps[gradient.any(-1)].tolist())
        )
        self.first_states.update(batch["state_in"]["h"][steps[:, 0] == 0].flatten().tolist())
        return out


class Idle(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize("takes_episodes", [False, True])
@pytest.mark.parametrize("length", [4, 9])
def test_dqn_trains_on_the_steps_within_a_burn_in_of_the_start(length, takes_episodes):
    config = brief(DQNConfig(), Steps).environment(env_config={"length": length})
    config.rl_module(rl_module_spec=RLModuleSpec(Watching), model_config=LSTM)
    if takes_episodes:
        config.training(learner_connector=lambda *_: Idle())
    Watching.trained_steps.clear()
    Watching.first_states.clear()
    with trained(config.training(burn_in_len=4)):
        assert Watching.trained_steps == set(range(length))
        assert Watching.first_states == {1}


def two_agents():
    return brief(DQNConfig(), make_multi_agent(Steps)).environment(env_config={"num_agents": 2})


def one_recurrent():
    specs = {"p0": RLModuleSpec(model_config=LSTM), "p1": RLModuleSpec()}
    spec = MultiRLModuleSpec(rl_module_specs=specs)
    return two_policies(two_agents()).rl_module(rl_module_spec=spec, model_config=SMALL)


def recurrent(config=None, model=LSTM):
    return (config or brief(DQNConfig(), Steps)).rl_module(model_config=model)


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize(
    "config",
    [
        lambda: recurrent().env_runners(num_envs_per_env_runner=2).training(n_step=3, num_atoms=11),
        lambda: recurrent(two_agents()).multi_agent(policies={"all"}, policy_mapping_fn=shared),
        lambda: recurrent(model={"use_lstm": True}),
        lambda: one_recurrent().training(n_step=2, burn_in_len=2),
        lambda: recurrent().training(burn_in_len=2, replay_buffer_config={"type": RLLIBS}),
        pytest.param(
            lambda: (
                recurrent(two_policies(two_agents()))
                .training(learner_connector=lambda *_: Idle())
                .learners(num_learners=2)
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["envs, n-step, atoms", "shared", "no max_seq_len", "mixed", "RLlib's buffer", "learners"],
)
def test_recurrent_dqn_trains(config):
    with trained(config()) as (algo, result):
        for module in algo.config.policies:
            assert 0 < result["learners"][module]["qf_loss"] < torch.inf


@pytest.mark.usefixtures("ray_running")
def test_recurrent_qmix_needs_no_max_seq_len():
    with trained(squad(model={"use_lstm": True})) as (_, result):
        assert result["learners"]["__all_modules__"]["qf_loss"] > 0


@pytest.mark.usefixtures("ray_running")
def test_a_burn_in_that_leaves_no_step_is_refused():
    with pytest.raises(ValueError, match=r"max_seq_len.*above burn_in_len=20, but has 20"):
        recurrent(model={"use_lstm": True}).training(burn_in_len=20).build_algo()
