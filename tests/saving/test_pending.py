"""Updates for samples that an earlier release drew before it saved, and single policies' states.

`fixtures/v2/pending.pickle` has what `written` gave under that release, and `v1` its policy.
"""

import pickle

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import (
    MultiAgentPrioritizedReplayBuffer,
    PrioritizedEpisodeReplayBuffer,
    StepReplay,
)

from ..episodes.helpers import P, chunk
from .specimens import FIXTURES

EXACT = {"alpha": 1, "eps": 0, "seed": 0}
STEPS = np.arange(100.0, 104)
DEMONSTRATIONS = dict.fromkeys(["obs", "actions", "rewards"], STEPS)
DEMONSTRATIONS |= {"new_obs": STEPS + 1, "terminateds": STEPS == 103}


def two_envs():
    return StepReplay(20, num_envs=2, autoreset=None, demonstrations=DEMONSTRATIONS, **EXACT)


def written():
    replay, episodes = two_envs(), PrioritizedEpisodeReplayBuffer(9, **EXACT)
    for t in range(3):
        obs = np.array([1.0, 11]) + t
        replay.add(obs, obs, obs, obs + 1, [t == 2] * 2, [False] * 2)
    whole, windows = replay.sample_sequences(8), replay.sample_sequences(4, 2, 1)
    episodes.add(chunk(0, 4))
    rows = episodes.sample_batch(1, batch_length_T=5, min_batch_length_T=1)[P]
    batches = MultiAgentPrioritizedReplayBuffer(9, **EXACT)
    batches.add(SampleBatch({"obs": [1.0, 2.0], "weights": [3.0, 4.0]}))
    return {
        "steps": (replay.get_state(), whole, windows),
        "episodes": (episodes.get_state(), dict(rows)),
        "policy": batches.replay_buffers[P].get_state(),
    }


@pytest.fixture
def saved():
    return pickle.loads((FIXTURES / "v2" / "pending.pickle").read_bytes())


def test_whole_episodes_beside_demonstrations_get_all_their_steps_set(saved):
    replay, (state, whole, _) = two_envs(), saved["steps"]
    replay.set_state(state)
    errors = np.where(whole["loss_mask"], whole["obs"][:, :1], np.nan)
    replay.update_priorities(whole["batch_indexes"], errors)
    assert replay.priorities().tolist() == [1, 11] * 3
    assert replay.stats(debug=True)["demonstrations"]["priority_min"] == 100


def test_windows_get_their_drawn_steps_set(saved):
    replay, (state, _, windows) = two_envs(), saved["steps"]
    replay.set_state(state)
    replay.update_priorities(windows["batch_indexes"], np.where(windows["loss_mask"], 5, np.nan))
    assert replay.priorities().tolist() == [
        5 if n in windows["batch_indexes"] else 1 for n in range(6)
    ]


def test_a_modules_latest_sequence_ignores_burn_in_and_padding(saved):
    buffer, (state, rows) = PrioritizedEpisodeReplayBuffer(9, **EXACT), saved["episodes"]
    buffer.set_state(state)
    buffer.update_priorities(np.where(rows["batch_indexes"] >= 0, 5, np.nan), P)
    assert buffer.priorities().tolist() == [
        5 if n in rows["batch_indexes"] else 1 for n in range(4)
    ]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_one_policys_state_opens(version):
    buffer = MultiAgentPrioritizedReplayBuffer(9, **EXACT)
    state = pickle.loads((FIXTURES / version / "pending.pickle").read_bytes())["policy"]
    buffer.replay_buffers["other"].set_state(state)
    assert buffer.priorities("other").tolist() == [3, 4]
