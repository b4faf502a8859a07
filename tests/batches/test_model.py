"""Random calls, compared with a plain-Python model."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from ray.rllib.policy.sample_batch import MultiAgentBatch, concat_samples

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer

from ..helpers import assert_same
from .helpers import steps

EPS, ALPHA, BETA = 0.01, 0.7, 0.5


@dataclass
class Item:
    rows: dict  # The obs by policy.
    steps: int
    priority: float


class ModelTable:
    def __init__(self):
        self.items, self.added, self.largest = {}, 0, 1.0

    def add(self, rows, size, weights):
        priority = max(np.mean(weights), EPS) if weights else self.largest
        self.items[self.added] = Item(rows, size, priority)
        self.added += 1

    def trim(self, capacity):
        while sum(item.steps for item in self.items.values()) > capacity:
            del self.items[min(self.items)]

    def update(self, ids, errors):
        for item in set(ids) & set(self.items):
            own = [abs(error) for i, error in zip(ids, errors, strict=True) if i == item]
            self.items[item].priority = 0.9 * max(own) + 0.1 * np.mean(own) + EPS
            self.largest = max(self.largest, self.items[item].priority)


AGENTS = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(0, 2), st.integers(1, 4)), min_size=1, max_size=4
)


class Machine(RuleBasedStateMachine):
    """`buffer` is swapped for restored copies; `twin` gets the same calls and never is."""

    @initialize(
        capacity=st.integers(6, 80),
        length=st.integers(1, 4),
        kind=st.sampled_from(["timesteps", "fragments", "sequences", "lockstep"]),
    )
    def start(self, capacity, length, kind):
        self.capacity, self.length, self.kind = capacity, length, kind
        self.buffer, self.twin = self.build(), self.build()
        self.tables, self.serial = defaultdict(ModelTable), 0

    def build(self):
        return MultiAgentPrioritizedReplayBuffer(
            self.capacity,
            replay_sequence_length=self.length,
            **{"replay_mode" if self.kind == "lockstep" else "storage_unit": self.kind},
            **{"alpha": ALPHA, "beta": BETA, "eps": EPS, "seed": 1},
        )

    @rule(
        episodes=st.lists(AGENTS, min_size=1, max_size=1) | st.just([[("a", 0, 4)]] * 9),
        weighted=st.booleans(),
    )
    def add(self, episodes, weighted):
        parts = defaultdict(list)
        for agents in episodes:
            eps_id, rows = -self.serial, []
            for agent, (policy, t, count) in enumerate(agents):
                obs = list(range(self.serial + 2, self.serial + 2 + count))
                self.serial += count
                weights = [value % 5 * 2 if weighted else 1 for value in obs]
                infos = [{"obs": value} for value in obs]
                parts[policy].append(steps(obs, eps_id, t, agent, weights=weights, infos=infos))
                rows += [(t + i, agent, policy, obs[i], weights[i]) for i in range(count)]
            self.model_add(rows, weighted)
        batch = MultiAgentBatch({p: concat_samples(b) for p, b in parts.items()}, 1)
        self.buffer.add(batch)
        self.twin.add(batch)

    def model_add(self, rows, weighted):
        if self.kind == "lockstep":
            runs = [("__all__", sorted(rows))]
        else:
            agents = sorted({row[1:3] for row in rows})
            runs = [(policy, [row for row in rows if row[1] == agent]) for agent, policy in agents]
        length = 99 if self.kind == "fragments" else self.length
        for key, run in runs:
            times = sorted({row[0] for row in run})
            for start in range(0, len(times), length):
                span = times[start : start + length]
                own = [row for row in run if row[0] in span]
                obs = {p: [row[3] for row in own if row[2] == p] for p in "abc"}
                self.tables[key].add(obs, len(span), [row[4] for row in own if weighted])
                self.tables[key].trim(self.capacity)

    @rule(count=st.integers(1, 12))
    def sample(self, count):
        sample = self.buffer.sample(count)
        assert_same(sample, self.twin.sample(count))
        for policy, batch in sample.policy_batches.items():
            items = self.tables["__all__" if self.kind == "lockstep" else policy].items
            least, row, drawn = min(item.priority for item in items.values()), 0, 0
            while row < len(batch["obs"]):
                item = items[batch["batch_indexes"][row]]
                obs = item.rows[policy]
                own = slice(row, row + len(obs))
                assert obs
                assert batch["obs"][own].tolist() == obs
                assert batch["infos"][own].tolist() == [{"obs": value} for value in obs]
                weight = (item.priority / least) ** (-ALPHA * BETA)
                np.testing.assert_allclose(batch["weights"][own], weight)
                row += self.length if self.kind == "sequences" else len(obs)
                drawn += 1
            assert drawn == count or (self.kind == "lockstep" and sample.count >= count)

    @precondition(lambda self: self.tables)
    @rule(data=st.data())
    def update(self, data):
        key = data.draw(st.sampled_from(sorted(self.tables)))
        table = self.tables[key]
        ids = st.integers(max(0, min(table.items) - 2), table.added - 1)
        unique = (lambda pair: pair[0]) if self.kind == "sequences" else None
        pairs = data.draw(st.lists(st.tuples(ids, st.floats(-9, 9)), min_size=1, unique_by=unique))
        update = tuple(map(list, zip(*pairs, strict=True)))
        table.update(*update)
        self.buffer.update_priorities({key: update})
        self.twin.update_priorities({key: update})

    @rule()
    def restore(self):
        state, self.buffer = self.buffer.get_state(), self.build()
        self.buffer.set_state(state)
        assert self.buffer.get_state() == self.twin.get_state()

    @rule(capacity=st.integers(6, 80))
    def resize(self, capacity):
        state, self.capacity = self.buffer.get_state(), capacity
        self.buffer, self.twin = self.build(), self.build()
        self.buffer.set_state(state)
        self.twin.set_state(state)
        for table in self.tables.values():
            table.trim(capacity)

    @invariant()
    def holds_what_the_model_holds(self):
        assert len(self.buffer) == sum(len(table.items) for table in self.tables.values())
        for key, table in self.tables.items():
            expected = [item.priority for item in table.items.values()]
            np.testing.assert_allclose(self.buffer.priorities(key), expected)


TestAgainstModel = pytest.mark.filterwarnings("ignore:Batches keep")(Machine.TestCase)
TestAgainstModel.settings = settings(max_examples=120, stateful_step_count=40)
