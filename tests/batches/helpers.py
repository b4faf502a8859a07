import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_mabuffers import (
    MultiAgentMixInReplayBuffer,
    MultiAgentPrioritizedReplayBuffer,
    MultiAgentReplayBuffer,
)

CLASSES = [MultiAgentReplayBuffer, MultiAgentPrioritizedReplayBuffer, MultiAgentMixInReplayBuffer]
P = "default_policy"


def prioritized(capacity=100, **options):
    defaults = {"alpha": 1, "beta": 1, "eps": 0, "seed": 0}
    return MultiAgentPrioritizedReplayBuffer(capacity, **defaults | options)


def steps(obs, eps_id=0, t=0, agent=0, end=False, **columns):
    """Consecutive steps of one agent."""
    obs = np.asarray(obs, np.float32)
    count = len(obs)
    terminateds = np.zeros(count, bool)
    terminateds[-1] = end
    base = {
        "obs": obs,
        "eps_id": np.full(count, eps_id),
        "t": np.arange(t, t + count),
        "agent_index": np.full(count, agent),
        "terminateds": terminateds,
    }
    return SampleBatch(base | columns)


def multi(**batches):
    return MultiAgentBatch(batches, max(batch.count for batch in batches.values()))


def held(buffer, policy=P, column="obs"):
    """A column of each item in a small prioritized buffer, oldest first."""
    found = {}
    while len(found) < len(buffer.priorities(policy)):
        batch = buffer.sample(1).policy_batches.get(policy)
        if batch is not None:
            found[batch["batch_indexes"][0]] = batch[column].tolist()
    return [found[item] for item in sorted(found)]


def distinct(buffer, policy=P, column="obs"):
    """The distinct values of a flat column in a small buffer."""
    return sorted(set(buffer.sample(3000)[policy][column].tolist()))
