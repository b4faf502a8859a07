import copy
import gc
import threading

import numpy as np
import psutil
import pytest
import ray
import torch
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import MultiAgentReplayBuffer

from ..helpers import assert_same
from .helpers import P, distinct, multi, prioritized, steps

pytestmark = pytest.mark.filterwarnings("ignore:.*not every batch")


class Opaque:
    def __init__(self, values):
        self.values = values


def ragged(*rows):
    return np.fromiter(rows, object, len(rows))


def one_row():
    return {
        "obs": {"image": np.ones((1, 2, 2), np.uint8), "pair": (np.array([3]), np.array([True]))},
        "rewards": np.array([0.1]),
        "name": np.array(["left"]),
        "when": np.array(["2026-01-01"], "datetime64[D]"),
        "nothing": np.zeros((1, 0), np.float32),
        "ragged": ragged(np.arange(3)),
        "grid": np.array([[{"a": 1}, None]], object),
        "infos": ragged({"deep": {"list": [1, (2, np.float32(3))], 4: {5}, "big": 2**80}}),
    }


def test_columns_come_back_as_they_went_in_and_nothing_is_shared():
    batch = SampleBatch(one_row())
    buffer = MultiAgentReplayBuffer()
    buffer.add(batch)
    assert_same(dict(batch), one_row())
    for given in (batch, buffer.sample(1)[P]):
        given["obs"]["image"][:] = 9
        given["ragged"][0][:] = 9
        given["infos"][0]["deep"]["list"].clear()
    assert_same(dict(buffer.sample(1)[P]), one_row())


def test_a_sample_is_a_sample_batch_like_any_other():
    buffer = MultiAgentReplayBuffer()
    buffer.add(steps([1, 2], seq_lens=[2]))
    sample, other = buffer.sample(3)[P], buffer.sample(3)[P]
    assert vars(sample) == vars(SampleBatch(dict(sample))) | {"accessed_keys": set()}
    sample["new"] = sample["obs"]
    assert not other.added_keys


def test_each_row_gets_its_own_info_dict():
    buffer = MultiAgentReplayBuffer()
    buffer.add(steps([1], infos=[{}]))
    first, second = buffer.sample(2)[P]["infos"]
    assert first == second == {}
    assert first is not second


def test_any_object_is_copied_and_one_that_cannot_be_is_refused():
    buffer, thing = MultiAgentReplayBuffer(), Opaque([1])
    buffer.add(steps([1], infos=[{"thing": thing}]))
    thing.values.append(2)
    assert buffer.sample(1)[P]["infos"][0]["thing"].values == [1]
    with pytest.raises(ValueError, match=r"'notes'.*cannot be copied"):
        buffer.add(steps([1], notes=[{"lock": threading.Lock()}]))


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize("unit", ["timesteps", "episodes"])
def test_the_object_store_is_not_pinned(unit):
    rows = ragged(np.ones(100_000), np.ones(200_000))
    reference = ray.put(steps(np.ones((2, 100_000)), ragged=rows, infos=[{"x": rows[0]}, {}]))
    batch = ray.get(reference)
    assert not batch["ragged"][0].flags.writeable
    buffer = prioritized(10, storage_unit=unit)
    buffer.add(batch)
    object_id = reference.hex()
    del batch, reference
    gc.collect()
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    assert object_id not in {getattr(key, "hex", lambda k=key: k)() for key in counts}
    buffer.add(steps(np.ones((1, 100_000)), t=2, end=True, ragged=rows[:1], infos=[{}]))
    assert buffer.sample(1)[P]["ragged"][0].flags.writeable


def test_demonstrations_and_rllibs_batches_mix():
    columns = {"obs": [1.0], "new_obs": [1.0], "actions": [0], "terminateds": [False]}
    buffer = MultiAgentReplayBuffer()
    buffer.add(SampleBatch(columns | {"rewards": [2]}))
    extra = {"weights": [3.0], "n_step": [2], "infos": [{"a": 1}], "t": [7]}
    with pytest.warns(UserWarning, match="not every batch") as caught:  # noqa: PT031
        buffer.add(SampleBatch(columns | extra | {"rewards": [0.5]}))
        buffer.add(SampleBatch(columns | {"rewards": [4]}))
    assert len(caught) == 1
    batch = buffer.sample(100)[P]
    rows = zip(*(batch[name].tolist() for name in ["rewards", *extra]), strict=True)
    assert {str(row) for row in rows} == {
        "(2.0, 1.0, 1, {}, 0)",
        "(0.5, 3.0, 2, {'a': 1}, 7)",
        "(4.0, 1.0, 1, {}, 0)",
    }


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (np.float32(1), np.float64(0.25), "float32"),
        (np.float32(1), np.float64(1e300), "float64"),
        (np.float32(1), np.int64(2**24 + 1), "float64"),
        (np.int32(1), np.int64(2), "int32"),
        (np.int32(1), np.int64(2**40), "int64"),
        (np.uint8(200), np.int8(-1), "int16"),
        (np.int64(1), np.float32(0.5), "float64"),
        (np.int64(1), np.float32(np.inf), "float64"),
        (np.True_, np.int64(2), "int64"),
        (np.str_("a"), np.str_("longer"), "<U6"),
    ],
)
def test_a_column_widens_only_when_a_value_would_not_fit(first, second, dtype):
    buffer = MultiAgentReplayBuffer(2)
    for value in (first, first, first, second):
        buffer.add(SampleBatch({"x": np.array([value])}))
    assert buffer.sample(1)[P]["x"].dtype == dtype
    assert distinct(buffer, column="x") == sorted([first.item(), second.item()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((2, 3))}, r"'obs' has rows of shape \[3\], expected \[\]"),
        ({"obs": {"x": np.zeros(2)}}, "'obs' has rows of shape"),
        ({"obs": np.array(["a", "b"])}, "'obs' has dtype"),
        ({"obs": None}, "'obs' is missing"),
        ({"t": np.zeros(1)}, "'t' has 1 rows, expected 2"),
        ({"eps_id": np.array([0.5, 1])}, "'eps_id' no dtype holds both"),
    ],
)
@pytest.mark.parametrize("mode", ["independent", "lockstep"])
def test_a_refused_add_changes_nothing_for_any_policy(change, message, mode):
    buffer = prioritized(3, replay_mode=mode)
    buffer.add(multi(a=steps([1, 2]), b=steps([3, 4], eps_id=2**60 + 1)))
    before, bad = buffer.get_state(), steps([5, 6])
    bad.update(change)
    if bad["obs"] is None:
        del bad["obs"]
    widening = steps([7, 8], terminateds=[0.5, 0], extra=[1, 2])
    with pytest.raises(ValueError, match=f"policy 'b': column {message}"):
        buffer.add(multi(a=widening, new=steps([9, 9]), b=bad))
    assert buffer.get_state() == before


def test_a_longer_column_is_cut_with_a_warning():
    buffer = MultiAgentReplayBuffer()
    with pytest.warns(UserWarning, match="'extra' has 3 rows"):
        buffer.add(SampleBatch({"obs": [1, 2], "extra": [4, 5, 6]}))
    assert distinct(buffer, column="extra") == [4, 5]


@pytest.mark.parametrize("bulk", [False, True])
def test_compressed_observations_are_decompressed(bulk):
    obs = np.arange(6, dtype=np.uint8).reshape(1, 2, 3)
    batch = SampleBatch({"rewards": [1.0], "obs": obs, "new_obs": {"x": obs}}).compress(bulk=bulk)
    before = copy.deepcopy(dict(batch))
    buffer = MultiAgentReplayBuffer()
    buffer.add(batch)
    assert_same(
        dict(buffer.sample(1)[P]), {"rewards": np.ones(1), "obs": obs, "new_obs": {"x": obs}}
    )
    assert_same(dict(batch), before)


def test_text_tensors_and_batches_filled_later_are_taken():
    batch = SampleBatch()
    batch["obs"], batch["actions"] = ["look north"], torch.ones(1, requires_grad=True)
    buffer = MultiAgentReplayBuffer()
    buffer.add(batch)
    expected = {"obs": np.array(["look north"]), "actions": np.ones(1, np.float32)}
    assert_same(dict(buffer.sample(1)[P]), expected)
    assert buffer.num_added == 1


def test_a_capacity_beyond_the_memory_is_refused_with_figures():
    buffer = prioritized(1e12)
    with pytest.raises(ValueError, match=r"capacity 1,000,000,000,000 needs at least .* GB"):
        buffer.add(steps([1]))


def test_memory_is_committed_as_rows_arrive():
    prioritized().add(steps([1]))
    before = psutil.Process().memory_info().rss
    buffer = prioritized(10**7)
    buffer.add(steps(np.ones((100, 16)), infos=[{}] * 100))
    assert psutil.Process().memory_info().rss - before < 40e6
