import time

import numpy as np
import ray

from rllib_mabuffers import ShardedReplay
from tests.batches.helpers import P, steps

EXACT = {"alpha": 1, "beta": 1, "eps": 0, "seed": 0}


def sharded(num_shards=2, capacity=100, **options):
    return ShardedReplay(EXACT | {"capacity": capacity} | options, num_shards)


def sharded_episodes(num_shards=2, capacity=100, **options):
    return sharded(num_shards, capacity, **{"type": "PrioritizedEpisodeReplayBuffer"} | options)


def ranked(first, last):
    """Steps whose observation is their priority."""
    values = np.arange(first, last, dtype=float)
    return steps(values, weights=values)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def kill(actor):
    """Returns once the actor is dead."""

    def dead():
        try:
            ray.get(actor.__ray_ready__.remote())
        except ray.exceptions.ActorDiedError:
            return True
        except ray.exceptions.ActorUnavailableError:
            pass
        return False

    ray.kill(actor)
    until(dead)


def weight_of(replay, policy=P):
    """The importance weight of each observation in a small buffer."""
    batch = replay.sample(20_000)[policy]
    return dict(zip(batch["obs"].tolist(), batch["weights"].tolist(), strict=True))
