"""Each buffer behind one small interface, holding the same 526-byte rows."""

from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers

ALPHA, BETA = 0.6, 0.4
Rows = dict[str, np.ndarray]


def make_rows(count: int) -> Rows:
    rng = np.random.default_rng(count)
    return {
        "obs": rng.random((count, 64), np.float32),
        "new_obs": rng.random((count, 64), np.float32),
        "actions": rng.integers(4, size=count),
        "rewards": rng.random(count, np.float32),
        "terminateds": np.zeros(count, bool),
        "truncateds": np.zeros(count, bool),
    }


class Ours:
    """`wrap` makes the peer's own input, untimed. `sample` returns the ids to update."""

    package: Any = rllib_mabuffers

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.buffer = self.package.MultiAgentPrioritizedReplayBuffer(
            capacity, prioritized_replay_alpha=ALPHA, prioritized_replay_beta=BETA
        )

    def wrap(self, rows: Rows) -> Any:
        return SampleBatch(rows)

    def add(self, batch: Any) -> None:
        self.buffer.add(batch)

    def sample(self, count: int) -> Any:
        return self.buffer.sample(count).policy_batches[DEFAULT_POLICY_ID]["batch_indexes"]

    def update(self, ids: Any, errors: np.ndarray) -> None:
        self.buffer.update_priorities({DEFAULT_POLICY_ID: (ids, errors)})


class RLlib(Ours):
    package = rllib

    def __init__(self, capacity: int) -> None:
        super().__init__(min(capacity, 2**15))  # It would take minutes and gigabytes to fill.


class Cpprb:
    def __init__(self, capacity: int) -> None:
        import cpprb

        self.capacity = capacity
        columns = {
            name: {"shape": values.shape[1:] or 1, "dtype": values.dtype}
            for name, values in make_rows(1).items()
        }
        self.buffer = cpprb.PrioritizedReplayBuffer(capacity, columns, alpha=ALPHA)

    def wrap(self, rows: Rows) -> Any:
        return rows

    def add(self, batch: Any) -> None:
        self.buffer.add(**batch)

    def sample(self, count: int) -> Any:
        return self.buffer.sample(count, beta=BETA)["indexes"]

    def update(self, ids: Any, errors: np.ndarray) -> None:
        self.buffer.update_priorities(ids, errors)


class Tianshou:
    """Its vector buffer is the one that takes many rows in a call."""

    def __init__(self, capacity: int, envs: int = 64) -> None:
        from tianshou import data

        self.capacity, self.batch = capacity, data.Batch
        self.buffer = data.PrioritizedVectorReplayBuffer(capacity, envs, alpha=ALPHA, beta=BETA)

    def wrap(self, rows: Rows) -> Any:
        names = ("obs", "obs_next", "act", "rew", "terminated", "truncated")
        return self.batch(dict(zip(names, rows.values(), strict=True))), np.arange(len(rows["obs"]))

    def add(self, batch: Any) -> None:
        self.buffer.add(*batch)

    def sample(self, count: int) -> Any:
        return self.buffer.sample(count)[1]

    def update(self, ids: Any, errors: np.ndarray) -> None:
        self.buffer.update_weight(ids, errors)


class BareNumPy:
    """The floor: a copy and a gather, with no priorities and no checks."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.next = capacity, 0
        self.rng = np.random.default_rng(0)
        self.columns = {
            name: np.zeros((capacity, *values.shape[1:]), values.dtype)
            for name, values in make_rows(1).items()
        }

    def wrap(self, rows: Rows) -> Any:
        return rows

    def add(self, batch: Any) -> None:
        count = len(batch["obs"])
        start = self.next if self.next + count <= self.capacity else 0
        self.next = start + count
        for name, column in self.columns.items():
            column[start : self.next] = batch[name]

    def sample(self, count: int) -> Any:
        ids = self.rng.integers(self.capacity, size=count)
        self.latest = {name: column.take(ids, 0) for name, column in self.columns.items()}
        return ids

    def update(self, ids: Any, errors: np.ndarray) -> None:
        pass


PEERS = {
    "ours": Ours,
    "RLlib": RLlib,
    "cpprb": Cpprb,
    "Tianshou": Tianshou,
    "bare NumPy": BareNumPy,
}


def filled(name: str, capacity: int) -> Any:
    return fill(PEERS[name](capacity))


def fill(peer: Any) -> Any:
    """Fill a buffer and give it uneven priorities."""
    batch = peer.wrap(make_rows(64))
    errors = np.random.default_rng(0).random(64) + 0.01
    for turn in range(peer.capacity // 64 + 1):
        peer.add(batch)
        if turn % 16 == 0:
            peer.update(peer.sample(64), errors)
    return peer
