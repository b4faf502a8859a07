"""Where RLlib's buffers are right, ours give the same."""

import numpy as np
import pytest
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers

from .helpers import P, multi, steps


def both(name, **options):
    return [getattr(package, name)(**options) for package in (rllib_mabuffers, rllib)]


def rows(sample, columns=None):
    return {
        policy: {
            tuple((name, batch[name][i].item(), batch[name].dtype) for name in columns or batch)
            for i in range(len(batch["obs"]))
        }
        for policy, batch in sample.policy_batches.items()
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"storage_unit": "fragments"},
        {"storage_unit": "episodes"},
        {"storage_unit": "sequences", "replay_sequence_length": 2},
        {"replay_mode": "lockstep"},
    ],
    ids=str,
)
def test_contents_and_counts_through_eviction(options):
    ours, theirs = both("MultiAgentReplayBuffer", capacity=8, **options)
    for episode in range(5):
        obs = np.arange(4) + 4 * episode
        batch = multi(
            a=steps(obs, eps_id=episode, end=True), b=steps(-obs, eps_id=episode, agent=1, end=True)
        )
        ours.add(batch)
        theirs.add(batch)
        assert (len(ours), ours._num_added) == (len(theirs), theirs._num_added)
    mine, reference = ours.sample(200), theirs.sample(200)
    assert mine.count == reference.count
    assert rows(mine, list(batch["a"])) == rows(reference, list(batch["a"]))
    mine, reference = ours.stats(), theirs.stats()
    assert mine.keys() == reference.keys()
    for key in (key for key in reference if key.startswith("policy_")):
        del reference[key]["est_size_bytes"]
        assert reference[key].items() <= mine[key].items()


def test_importance_weights():
    buffers = both("MultiAgentPrioritizedReplayBuffer", capacity=8)
    weights = []
    for buffer in buffers:
        buffer.add(steps(range(5)))
        buffer.update_priorities({P: (np.arange(5), np.array([0.5, -2, 3, 1, 7]))})
        buffer.add(steps([5]))
        batch = buffer.sample(500)[P]
        weights.append(dict(zip(batch["batch_indexes"], batch["weights"], strict=True)))
    assert weights[0] == pytest.approx(weights[1])
    assert buffers[0].stats().keys() == buffers[1].stats().keys()


@pytest.mark.parametrize(("ratio", "added", "asked"), [(0.5, 1, 2), (0.66, 1, 9), (0.3, 9, 5)])
def test_the_mixing_rule(ratio, added, asked):
    sizes = []
    for buffer in both("MultiAgentMixInReplayBuffer", capacity=5000, replay_ratio=ratio):
        counts = []
        for _ in range(300):
            buffer.add(steps(range(added), weights=np.ones(added), batch_indexes=np.ones(added)))
            counts.append(buffer.sample(asked).count)
        sizes.append(np.mean(counts))
    assert sizes[0] == pytest.approx(sizes[1], abs=0.15)
