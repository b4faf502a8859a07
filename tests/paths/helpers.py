import functools

import numpy as np
import pytest

from rllib_mabuffers import EnsembleReplayBuffer, PathReplayBuffer

KEYS = ("observations", "actions", "rewards", "next_observations", "terminals")

both = pytest.mark.parametrize(
    "make",
    [PathReplayBuffer, functools.partial(EnsembleReplayBuffer, num_ensemble=3)],
    ids=["plain", "ensemble"],
)


def path(start, stop, **changes):
    """Steps whose every value follows from their number, which is also their reward."""
    t = np.arange(start, stop)
    observations = np.stack([t, -t], 1).astype(np.float32)
    return {
        "observations": observations,
        "actions": t[:, None] * 0.5,
        "rewards": t.astype(np.float64),
        "next_observations": observations + 1,
        "terminals": t % 3 == 0,
        "agent_infos": [{} for _ in t],
        "env_infos": [{"speed": 2 * n, "place": [n, n + 1], "other": "text"} for n in t.tolist()],
    } | changes


def add_steps(buffer, steps):
    for t, info in enumerate(steps["env_infos"]):
        mask = {"mask": steps["masks"][t]} if "masks" in steps else {}
        buffer.add_sample(*(steps[key][t] for key in KEYS), env_info=info, agent_info={}, **mask)
    buffer.terminate_episode()


def numbers(batch):
    """The number of each step in a batch, whose rows must be whole."""
    t = batch["rewards"]
    assert np.array_equal(batch["observations"], np.hstack([t, -t]))
    assert np.array_equal(batch["next_observations"], batch["observations"] + 1)
    assert np.array_equal(batch["actions"], t * 0.5)
    assert np.array_equal(batch["terminals"], t % 3 == 0)
    return t[:, 0].astype(int)


def held(buffer):
    return np.unique(numbers(buffer.random_batch(2000))).tolist()
