import numpy as np
import pytest
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers

from ..batches.helpers import P, distinct, held, multi, steps


def moved(name, batches, change=None, **options):
    theirs, ours = (getattr(package, name)(**options) for package in (rllib, rllib_mabuffers))
    for batch in batches:
        theirs.add(batch)
    if change:
        change(theirs)
    ours.set_state(theirs.get_state())
    assert (len(ours), ours.num_added) == (len(theirs), theirs._num_added)
    return ours


def test_rows_keep_their_order_and_priorities():
    ours = moved(
        "MultiAgentPrioritizedReplayBuffer",
        [steps(range(6))],
        lambda theirs: theirs.update_priorities({P: (np.arange(4), np.array([4, 5, 2, 3.0]))}),
        capacity=4,
    )
    ours.add(steps([6]))
    assert held(ours) == [[3], [4], [5], [6]]
    assert ours.priorities() == pytest.approx([3, 4, 5, 5], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"storage_unit": "episodes"}, [[1, 2, 3]]),
        ({"storage_unit": "sequences", "replay_sequence_length": 2}, [[1, 2], [3, 0]]),
    ],
)
def test_items_stay_whole(options, expected):
    ours = moved("MultiAgentPrioritizedReplayBuffer", [steps([1, 2, 3], end=True)], **options)
    assert held(ours) == expected


def test_lockstep():
    batch = multi(a=steps([1, 2]), b=steps([3, 4], agent=1))
    ours = moved("MultiAgentReplayBuffer", [batch], replay_mode="lockstep")
    sample = ours.sample(20)
    assert (sample["b"]["obs"] - sample["a"]["obs"] == 2).all()
    assert distinct(ours, "a") == [1, 2]
    independent = rllib.MultiAgentReplayBuffer()
    independent.add(batch)
    with pytest.raises(ValueError, match="replay_mode"):
        ours.set_state(independent.get_state())


def test_the_mix_ins_pending_items_stay_pending():
    ours = moved(
        "MultiAgentMixInReplayBuffer", [steps(range(5))], lambda b: b.sample(2), replay_ratio=0
    )
    assert ours.sample(9)[P]["obs"].tolist() == [2, 3, 4]
