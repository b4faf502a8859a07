"""A sampled transition is a true `SingleAgentEpisode`, whatever is done with it first."""

import copy
import pickle

import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray import cloudpickle
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_mabuffers import PrioritizedEpisodeReplayBuffer

SPACES = {"observation_space": spaces.Box(0, 9, (2,)), "action_space": spaces.Discrete(9)}


def episode_from(t, steps, **more):
    """Observation t is [t, t], action t is t, and its reward is 10 t."""
    return SingleAgentEpisode(
        observations=[np.full(2, i, np.float32) for i in range(t, t + steps + 1)],
        infos=[{"t": i} for i in range(t, t + steps + 1)],
        actions=list(range(t, t + steps)),
        rewards=[10.0 * i for i in range(t, t + steps)],
        len_lookback_buffer=0,
        t_started=t,
        **SPACES | more,
    )


def sampled(count):
    buffer = PrioritizedEpisodeReplayBuffer(100, seed=0)
    buffer.add(episode_from(0, 6))
    return buffer.sample(count, include_infos=True)


def contents(episode):
    return [
        episode.get_observations(),
        episode.get_infos(),
        episode.get_actions(),
        episode.get_rewards(),
        episode.get_extra_model_outputs("n_step"),
        (episode.t_started, episode.t, episode.is_numpy, episode.custom_data),
    ]


def step_on(episode):
    outputs = {"n_step": 1, "weights": 1.0}
    episode.add_env_step(np.zeros(2, np.float32), 0, 1.0, {}, extra_model_outputs=outputs)


USES = {
    "step": lambda e: (e.get_observations(slice(0, 1)), e.get_actions(slice(0, 1))),
    "next": lambda e: e.get_observations(slice(1, 2)),
    "last": lambda e: (e.get_observations(-1), e.get_actions([0]), e.get_rewards(0)),
    "filled": lambda e: e.get_rewards(slice(-1, 1), neg_index_as_lookback=True, fill=0.0),
    "one hot": lambda e: e.get_actions(slice(0, 1), one_hot_discrete=True),
    "output": lambda e: e.get_extra_model_outputs("n_step", slice(0, 1)),
    "output names": lambda e: sorted(e.extra_model_outputs.keys()),
    "outputs": lambda e: {name: own.data for name, own in e.extra_model_outputs.items()},
    "has output": lambda e: ["n_step" in e.extra_model_outputs, len(e.extra_model_outputs)],
    "copied outputs": lambda e: copy.copy(e.extra_model_outputs)["n_step"].data,
    "pickled outputs": lambda e: pickle.loads(pickle.dumps(e.extra_model_outputs))["n_step"].data,
    "assign output": lambda e: e.extra_model_outputs.update(n_step=episode_from(8, 1).actions),
    "set": lambda e: e.set_rewards(new_data=-1.0, at_indices=0),
    "set output": lambda e: e.set_extra_model_outputs(key="n_step", new_data=7, at_indices=0),
    "assign": lambda e: setattr(e, "rewards", episode_from(8, 1).rewards),
    "custom": lambda e: e.custom_data.update(note=1),
    "space": lambda e: e.observation_space.high,
    "step on": step_on,
    "return": lambda e: e.get_return(),
    "numpy": lambda e: contents(e.to_numpy()),
    "slice": lambda e: contents(e[0:1]),
    "state": lambda e: contents(SingleAgentEpisode.from_state(e.get_state())),
    "copy": lambda e: contents(copy.copy(e)),
    "deep copy": lambda e: contents(copy.deepcopy(e)),
    "pickle": lambda e: contents(pickle.loads(pickle.dumps(e))),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_first_use_gives_what_a_constructed_episode_gives(use):
    for episode in sampled(8):
        outputs = {"n_step": [1], "weights": [1.0]}
        plain = episode_from(episode.t_started, 1, extra_model_outputs=outputs)
        assert isinstance(episode, SingleAgentEpisode)
        for read in (use, USES["step"], lambda e: e.get_rewards(slice(0, 1)), contents):
            tree.map_structure(np.testing.assert_array_equal, read(episode), read(plain))


def test_a_pickle_holds_one_plain_episode_and_not_the_sample():
    few, many = (cloudpickle.dumps(sampled(count)[0]) for count in (1, 2000))
    assert b"rllib_mabuffers" not in many
    assert len(many) == len(few)


def test_changing_one_episode_leaves_the_others():
    first, *others = sampled(30)
    first.get_observations(slice(0, 1))[0][:] = -1
    first.get_rewards(slice(0, 1))[0] = -1
    assert first.get_observations(0).tolist() == [-1, -1]
    assert first.get_rewards(0) == 10 * first.t_started
    assert all(episode.get_observations(0)[0] == episode.t_started for episode in others)
