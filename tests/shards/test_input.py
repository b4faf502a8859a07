"""Shards take, convert and refuse input as one buffer does."""

import warnings

import numpy as np
import psutil
import pytest
import ray
import torch
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer, ShardedReplay, load
from rllib_mabuffers.core.common.memory import memory_limit
from rllib_mabuffers.core.common.nests import map_leaves, objects
from tests.batches.helpers import P, multi, prioritized, steps
from tests.helpers import assert_same
from tests.shards.helpers import EXACT, ranked, sharded, weight_of

pytestmark = pytest.mark.usefixtures("warm")

F32, F64 = np.float32([0.1]), np.float64([0.1])


def row(number, **columns):
    return SampleBatch({"obs": np.float32([number]), **columns})


def rows_one_by_one(buffer, count):
    """Each row as a sample that has no other gives it, with its dtypes."""
    found = {}
    while len(found) < count:
        data = dict(buffer.sample(1)[P])
        del data["batch_indexes"]
        found[data["obs"].item()] = map_leaves(lambda leaf: (leaf.dtype, leaf.tolist()), data)
    return found


@pytest.mark.filterwarnings("ignore:.*not every batch has the columns")
@pytest.mark.parametrize(
    "columns",
    [
        [{"x": F32}, {"x": F64}],
        [{"x": F64}, {"x": F32}],
        [{"x": F32}, {"x": F64}, {"x": F64 * 1e300}],
        [{"x": np.int8([1])}, {"x": np.float32([2])}, {"x": np.float32([0.5])}, {"x": F64}],
        [{"x": np.int32([1])}, {"x": [2]}],
        [{"x": np.array(["a"])}, {"x": np.array(["abc"])}],
        [{"x": objects([None])}, {"x": np.ones(1)}],
        [{"x": {"a": (F32, F64)}}, {"x": {"a": (F64, F32)}}],
        [{"x": F32}, {"y": F64}],
        [{}, {"rewards": F32}],
    ],
    ids=range(10),
)
def test_columns_and_dtypes_do_not_depend_on_the_shard(columns, tmp_path):
    replay, single = sharded(), prioritized()
    for number, own in enumerate(columns):
        replay.add(row(number, **own))
        single.add(row(number, **own))
    expected = rows_one_by_one(single, len(columns))
    assert rows_one_by_one(replay, len(columns)) == expected
    if len(columns) > 2:
        replay.save(tmp_path / "replay")
        assert rows_one_by_one(load(tmp_path / "replay", num_shards=3), len(columns)) == expected


def test_another_user_converts_to_the_stored_dtypes_and_leaves_its_batch_alone():
    replay, batch = sharded(3), row(1, x=F64)
    replay.add(row(0, x=F32))
    other = ray.get(ray.put(replay))
    for _ in range(3):
        other.add(batch)
    assert replay.sample(50)[P]["x"].dtype == np.float32
    assert_same(dict(batch), dict(row(1, x=F64)))


@pytest.mark.filterwarnings("ignore:.*not every batch has the columns")
@pytest.mark.parametrize(
    "columns",
    [
        [{"x": F32}, {"x": np.array(["left"])}],
        [{"x": F32}, {"x": objects([None])}],
        [{"x": np.int64([2**60 + 1])}, {"x": np.int64([[1]])}],
        [{}, {"rewards": F32}, {}],
    ],
    ids=range(4),
)
def test_an_empty_shard_refuses_what_one_buffer_would(columns):
    messages = []
    for buffer in (sharded(3), prioritized()):
        for own in columns[:-1]:
            buffer.add(row(0, **own))
        with pytest.raises(ValueError, match="column") as refusal:
            buffer.add(row(0, **columns[-1]))
        messages.append(str(refusal.value))
        assert len(buffer) == len(columns) - 1
    assert messages[0] == messages[1]


@pytest.mark.parametrize("mode", ["independent", "lockstep"])
def test_shards_on_one_node_share_its_memory(mode, tmp_path):
    batch = multi(a=steps(np.zeros((1, 2**18))))  # A megabyte a row.
    too_many = 3 * memory_limit() // 2**21
    replay = sharded(capacity=too_many, replay_mode=mode)
    with pytest.raises(ValueError, match=r"a node with 2 of the shards.*GB of memory"):
        replay.add(batch)
    assert len(replay) == 0
    replay = sharded(capacity=10, replay_mode=mode)
    replay.add(batch)
    replay.save(tmp_path / "replay")
    with pytest.raises(ValueError, match=r"a node with 3 of the shards.*GB of memory"):
        load(tmp_path / "replay", capacity=too_many, num_shards=3)


def test_shards_on_one_node_share_its_disk_also_for_a_later_policy(tmp_path):
    replay = sharded(
        capacity=3 * psutil.disk_usage(str(tmp_path)).free // 2**23, storage_dir=tmp_path
    )
    replay.add(multi(a=steps([1])))
    with pytest.raises(ValueError, match=r"a node with 2 of the shards.*free in storage_dir"):
        replay.add(multi(b=steps(np.zeros((1, 2**20)))))


def test_weight_and_beta_may_be_positional():
    replay = sharded()
    replay.add(steps([1]), 2.0)
    replay.add(steps([2]), {P: 8.0})
    rows = replay.sample(200, None, 0.5)[P]
    assert dict(zip(rows["obs"], rows["weights"], strict=True)) == {1: 1, 2: 0.5}


def test_unknown_keywords_warn_once_in_the_caller():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replay = ShardedReplay({"num_shards": 5, "shard_capacity": 3}, 2)
        for _ in range(2):
            replay.add(steps([1]), weigth=5.0)
            replay.sample(8, n_steps=3)
    names = ["'num_shards'", "'shard_capacity'", "'weigth'. Did you mean 'weight'", "'n_steps'"]
    assert [sum(name in str(w.message) for w in caught) for name in names] == [1] * 4


def test_a_subclass_gets_the_keywords_of_its_own_add():
    class Scaled(MultiAgentPrioritizedReplayBuffer):
        def add(self, batch, scale=1.0, **kwargs):
            super().add(batch, weight=scale * kwargs["weight"])

    replay = ShardedReplay(EXACT | {"type": Scaled}, 2)
    replay.add(steps([1]), 1.0)
    replay.add(steps([2]), 2.0, scale=2.0)
    assert weight_of(replay) == {1: 1, 2: 0.25}


def test_tensors_that_need_grad_are_taken():
    replay, one = sharded(), torch.ones(1, requires_grad=True)
    replay.add(ranked(2, 3))
    replay.add(SampleBatch(dict(steps([0])) | {"obs": one * 4}), weight=one * 4)
    assert weight_of(replay) == {2: 1, 4: 0.5}
    ids = torch.as_tensor(np.unique(replay.sample(100)[P]["batch_indexes"]))
    replay.update_priorities({P: (ids, one * torch.tensor([8.0, -2.0]))})
    assert weight_of(replay) == {2: 0.25, 4: 1}
