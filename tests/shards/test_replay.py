"""A sharded buffer acts as one big buffer."""

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import SampleBatch

import rllib_mabuffers
from rllib_mabuffers import ShardedReplay, load
from rllib_mabuffers.cli.inspection import inspect
from tests.batches.helpers import P, multi, prioritized, steps
from tests.helpers import assert_same
from tests.shards.helpers import EXACT, ranked, sharded, weight_of

pytestmark = pytest.mark.usefixtures("warm")


def test_uneven_shards_draw_and_weigh_as_one_buffer():
    options = {"alpha": 0.7, "beta": 0.5}
    replay, single = sharded(3, **options), prioritized(**options)
    for batch in (ranked(2, 4), ranked(4, 30), ranked(200, 201)):
        replay.add(batch)
        single.add(batch)
    assert [replay.stats()[f"shard_{i}"][f"policy_{P}"]["num_entries"] for i in range(3)] == [
        2, 26, 1,
    ]  # fmt: skip
    assert weight_of(replay) == pytest.approx(weight_of(single))
    drawn = replay.sample(100_000)[P]["obs"]
    values, counts = np.unique(drawn, return_counts=True)
    expected = len(drawn) * values**0.7 / (values**0.7).sum()
    assert (abs(counts - expected) < 4 * expected**0.5).all()
    for part in np.split(drawn, 4):  # The shards' draws are shuffled together.
        assert (part == 200).mean() == pytest.approx(expected[-1] / len(drawn), abs=0.01)


def test_weights_count_a_shard_that_gave_nothing_and_follow_the_schedule():
    replay = sharded(beta=[[0, 0.0], [4, 1.0]])
    replay.add(steps([1], weights=[1e-8]))
    replay.add(steps([2], weights=[1e8]))
    assert replay.sample(3)[P]["weights"] == pytest.approx([1e-8] * 3)
    assert replay.sample(3, beta=0)[P]["weights"].tolist() == [1, 1, 1]


def test_uniform_shards_are_weighed_by_size():
    replay = ShardedReplay({"type": "MultiAgentReplayBuffer", "capacity": 100, "seed": 0}, 2)
    assert replay.sample(4).count == 0
    replay.add(steps([0]))
    replay.add(steps(range(1, 10)))
    batch = replay.sample(20_000)[P]
    assert np.bincount(batch["obs"].astype(int)) == pytest.approx([2000] * 10, rel=0.1)
    assert "batch_indexes" not in batch
    with pytest.raises(ValueError, match="not prioritized"):
        replay.update_priorities({P: ([0], [1.0])})


def test_the_shards_divide_the_capacity():
    replay = sharded(capacity=10)
    replay.add(ranked(2, 12))  # More than one shard holds.
    assert len(replay) == replay.capacity == 10
    for first in range(12, 22, 5):
        replay.add(ranked(first, first + 5))
    assert sorted(weight_of(replay)) == list(range(12, 22))
    assert replay.num_added == 20
    assert replay.stats()[f"policy_{P}"]["fill"] == 1


def test_priorities_return_to_their_shard_and_policy():
    replay = sharded(3)
    for first in (1, 4, 7):
        replay.add(multi(a=steps(range(first, first + 3)), b=steps([first])))
    replay.add(multi(c=steps([5])))
    batch = replay.sample(500)
    assert batch.count == 1500
    replay.update_priorities({"a": (batch["a"]["batch_indexes"], -batch["a"]["obs"])})
    assert weight_of(replay, "a") == pytest.approx({n: 1 / n for n in range(1, 10)})
    assert weight_of(replay, "b") == {1: 1, 4: 1, 7: 1}
    assert list(replay.sample(2, "c").policy_batches) == ["c"]
    assert {key: rows.count for key, rows in replay.sample(0).policy_batches.items()} == {
        "a": 0, "b": 0, "c": 0,
    }  # fmt: skip
    with pytest.raises(ValueError, match="unknown policy 'd'"):
        replay.sample(1, "d")


def test_a_refusal_changes_no_shard():
    replay = sharded(3)
    replay.add(ranked(2, 4))
    replay.add(ranked(4, 6))
    before = weight_of(replay)
    ids = np.unique(replay.sample(200)[P]["batch_indexes"])
    for update, message in [
        ((ids, [9, 9, 9, np.nan]), "finite"),
        ((ids + np.array([0, 0, 0, 50]), [9] * 4), "ids below"),
        (([-5], [9]), "must be ids"),
        ((ids, [9]), "1 errors for 4"),
        (ids, "expected"),
    ]:
        with pytest.raises(ValueError, match=f"^policy '{P}'.*{message}"):
            replay.update_priorities({P: update})
    with pytest.raises(ValueError, match="'obs' has rows of shape"):
        replay.add(SampleBatch(dict(steps([1])) | {"obs": np.zeros((1, 2))}))  # The empty shard's.
    with pytest.raises(ValueError, match="not negative"):
        replay.add(steps([1]), weight=-1)
    assert weight_of(replay) == before


@pytest.mark.parametrize(
    ("config", "count", "message"),
    [
        ({"capacity": 1}, 2, "at least num_shards"),
        ({}, 0, "num_shards"),
        ({"type": "StepReplay"}, 2, "type must be one of"),
    ],
)
def test_bad_options_are_refused_at_once(config, count, message):
    with pytest.raises(ValueError, match=message):
        ShardedReplay(config, count)


def _episode(number, **columns):
    obs = 10 * number + np.arange(3 + number % 2)
    nested = {"x": (obs, obs[:, None] * 2.0)}
    return steps(
        obs, number, end=True, nested=nested, infos=[{"n": int(n)} for n in obs], **columns
    )


def _items(buffer):
    """Each distinct item that can be drawn, with its weight."""
    found = {}
    for _ in range(150):
        batches = buffer.sample(1).policy_batches
        for rows in batches.values():
            del rows["batch_indexes"]
        found[repr({key: rows["obs"].tolist() for key, rows in sorted(batches.items())})] = batches
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"replay_sequence_length": 2},
        {"storage_unit": "episodes"},
        {"storage_unit": "sequences", "replay_sequence_length": 3, "replay_burn_in": 1},
        {"replay_mode": "lockstep", "replay_sequence_length": 2},
    ],
    ids=str,
)
def test_items_come_back_as_from_one_buffer_also_after_resharding(options, tmp_path):
    replay, single = sharded(**options), prioritized(**options)
    for number in range(3):
        others = {"b": _episode(number, agent=1)} if number and "replay_mode" in options else {}
        for buffer in (replay, single):
            buffer.add(multi(a=_episode(number), **others), weight=1 + number / 4)
    replay.save(tmp_path / "replay")
    expected = _items(single)
    assert_same(_items(replay), expected)
    assert_same(_items(load(tmp_path / "replay", num_shards=3)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"storage_unit": "episodes"},
        {"storage_unit": "sequences", "replay_sequence_length": 3},
        {"replay_mode": "lockstep", "replay_sequence_length": 3},
        {"type": "MultiAgentMixInReplayBuffer", "storage_unit": "fragments"},
    ],
    ids=str,
)
def test_min_sample_size_is_met_exactly(options):
    replay = sharded(min_sample_size=11, **options)
    for number in range(4):
        replay.add(multi(a=_episode(number)))
    for _ in range(20):
        batch = replay.sample(1)
        assert batch.count == batch["a"].count == 11


def test_errors_on_padding_are_ignored():
    options = {"storage_unit": "sequences", "replay_sequence_length": 4, "min_sample_size": 10}
    replay = sharded(**options)
    for number in range(4):
        replay.add(_episode(number))
    for _ in range(20):
        rows = replay.sample(1)[P]
        errors = np.where(rows["weights"] > 0, 5.0, np.nan)
        replay.update_priorities({P: (rows["batch_indexes"], errors)})
    for index in range(2):
        held = replay.stats(debug=True)[f"shard_{index}"][f"policy_{P}"]
        assert held["priority_min"] == held["priority_max"] == 5


def test_the_pieces_of_an_episode_meet_in_one_shard():
    replay = sharded(storage_unit="episodes")
    for t in range(3):
        both = {"obs": [t, 10 + t], "eps_id": [-4, 7], "t": [t, t], "terminateds": [t == 2] * 2}
        replay.add(SampleBatch(both))
    drawn = {tuple(replay.sample(1)[P]["obs"]) for _ in range(30)}
    assert drawn == {(0, 1, 2), (10, 11, 12)}
    assert replay.num_added == 6


def test_the_mix_in_serves_each_fresh_item_once():
    replay = sharded(type="MultiAgentMixInReplayBuffer", replay_ratio=0.75)
    replay.add(ranked(2, 4))
    replay.add(ranked(4, 8))
    batches = [replay.sample(8)[P] for _ in range(3)]
    assert [batch.count for batch in batches] == [8, 8, 8]
    assert sorted(np.concatenate([batch["obs"][:2] for batch in batches])) == list(range(2, 8))
    assert all(batch["weights"][:2].tolist() == [1, 1] for batch in batches)
    assert replay.sample(8).count == 0


def test_a_snapshot_gives_the_same_samples(tmp_path):
    replay = sharded()
    for first in (2, 12, 22):
        replay.add(ranked(first, first + 10))
    replay.save(tmp_path / "replay")

    def go_on(buffer):
        buffer.add(ranked(40, 45))
        return buffer.sample(50)

    shown = inspect(tmp_path / "replay").summary["policies"]
    assert [policy["rows"] for policy in shown.values()] == [20, 10]
    expected, loaded = go_on(replay), load(tmp_path / "replay")
    assert type(loaded) is rllib_mabuffers.ShardedReplay
    assert_same(go_on(loaded), expected)


def test_resharding_evens_the_shards_out_and_keeps_the_newest(tmp_path):
    replay = sharded(3, capacity=192)
    for first in range(2, 194):
        replay.add(ranked(first, first + 1))
    old_ids = replay.sample(50)[P]["batch_indexes"]
    replay.save(tmp_path / "replay")
    loaded = load(tmp_path / "replay", num_shards=2)
    loaded.update_priorities({P: (old_ids, np.full(50, 1e6))})
    assert (len(loaded), loaded.num_added, loaded.stats()["stale_updates"]) == (192, 192, 50)
    assert weight_of(loaded, P) == pytest.approx({n: 2 / n for n in range(2, 194)})
    smaller = load(tmp_path / "replay", num_shards=2, capacity=96)
    assert sorted(weight_of(smaller)) == list(range(98, 194))


def test_a_refused_state_changes_no_shard():
    replay = sharded()
    replay.add(ranked(2, 4))
    state = replay.get_state()
    assert state == replay.get_state()
    replay.add(ranked(4, 6))
    del state["shards"][1]["buffer"]["policies"]
    for bad in (state, prioritized().get_state()):
        with pytest.raises(ValueError, match="cannot read the state"):
            replay.set_state(bad)
    assert sorted(weight_of(replay)) == [2, 3, 4, 5]


def test_frames_on_disk_survive_resharding(tmp_path):
    replay = sharded(frame_stack=2, storage_dir=tmp_path)
    frames = np.random.default_rng(0).integers(255, size=(21, 12, 12), dtype=np.uint8)
    stacks = np.stack([frames[:-1], frames[1:]], -1)
    for part in np.split(np.arange(20), 2):
        replay.add(SampleBatch({"obs": stacks[part], "actions": part}))
    replay.save(tmp_path / "replay")
    rows = load(tmp_path / "replay", num_shards=3, storage_dir=tmp_path).sample(500)[P]
    assert len(set(rows["actions"])) == 20
    assert_same(rows["obs"], stacks[rows["actions"]])


def test_pickles_need_consent(tmp_path):
    replay = ShardedReplay(EXACT, 2)
    replay.add(steps([1], infos=[{"span": range(3)}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        replay.save(tmp_path / "replay")
    assert not list(tmp_path.iterdir())
    replay.save(tmp_path / "replay", allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle"):
        load(tmp_path / "replay")
    loaded = load(tmp_path / "replay", allow_pickle=True)
    assert loaded.sample(1)[P]["infos"][0] == {"span": range(3)}
