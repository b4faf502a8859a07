"""Shards that hold episodes behave as one episode buffer does."""

import collections

import numpy as np
import pytest
import ray
from gymnasium.spaces import Discrete
from scipy.stats import chi2_contingency

from rllib_mabuffers import PrioritizedEpisodeReplayBuffer, ShardedReplay, load
from rllib_mabuffers.core import Query, backend_of

from ..episodes.helpers import P, chunk, prioritized, table, team
from ..helpers import assert_same
from ..joint import world
from ..joint.test_episode_buffers import chunks_without_end
from .helpers import kill, sharded_episodes, until
from .test_losses import lose  # noqa: F401

pytestmark = pytest.mark.usefixtures("warm")


def named(episode, id_):
    """A number for an id decides the shard."""
    episode.id_ = id_
    return episode


def uneven(**options):
    """One buffer, and 3 shards with the same: one has a long episode, one many short, one none."""
    options |= {"capacity": 300}
    both = prioritized(**options), sharded_episodes(3, **options)
    lives = {3: [14, 9], 1: [2], 4: [1], 7: [3, 1], 10: [5], 13: [2, 2]}
    for buffer in both:
        for id_, own in lives.items():
            buffer.add(named(team(own, base=1000 * id_), id_), weight={"m0": id_, "m1": 20 - id_})
    return both


def entries(columns):
    """How often each entry occurs, with all its values but its id."""
    names = sorted(columns.keys() - {"batch_indexes", "agents"})
    leaves = [v["h"] if isinstance(v, dict) else v for v in map(columns.get, names)]
    rows = np.hstack([np.reshape(v, (len(v), -1)) for v in leaves], dtype=float).round(6)
    return collections.Counter((*names, *row) for row in rows.tolist())


def even(buffer):
    with backend_of(buffer).for_learner(Query(placement="even")):
        return buffer.sample_batch(60_000, batch_length_T=4, min_batch_length_T=1, lookback=1)["m0"]


SEQUENCES = {"batch_length_T": 4, "min_batch_length_T": 1, "lookback": 1}
SAMPLES = {
    "transitions": lambda b: b.sample_batch(20_000, n_step=3, gamma=0.5, lookback=1)["m0"],
    "a module that few steps have": lambda b: b.sample_batch(9000, modules_to_sample="m1")["m1"],
    "sequences": lambda b: b.sample_batch(40_000, **SEQUENCES)["m0"],
    "a learner's sequences": even,
}
JOINT = {
    "joint transitions": lambda b: b.sample_joint(20_000, 2, 0.5),
    "an agent that few steps have": lambda b: b.sample_joint(9000, agents=[1]),
    "windows": lambda b: b.sample_sequences(20_000, 3, 1),
    "whole episodes": lambda b: b.sample_sequences(9000),
}


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_uneven_shards_give_the_samples_and_weights_of_one_buffer(mode):
    both = uneven(replay_mode=mode, beta=0.7)
    for name, sample in (SAMPLES | (JOINT if mode == "synchronized" else {})).items():
        one, many = (entries(dict(sample(buffer))) for buffer in both)
        assert one.keys() == many.keys(), name
        assert chi2_contingency([[own[k] for k in one] for own in (one, many)])[1] > 1e-3, name


def test_a_small_sample_of_sequences_is_whole_whichever_draws_are_cut_off():
    _, replay = uneven()
    for _ in range(40):
        rows = replay.sample_batch(7, batch_length_T=6, modules_to_sample="m0")["m0"]
        assert rows["seq_lens"][:-1].sum() < 7 <= rows["seq_lens"].sum()
        assert ((rows["batch_indexes"] >= 0) == (rows["new_obs"] == rows["obs"] + 1)).all()


def test_a_learners_sequences_are_no_wider_than_the_longest():
    _, replay = uneven()
    with backend_of(replay).for_learner(Query(["m1"], placement="even", is_trimmed=True)):
        rows = replay.sample_batch(900, batch_length_T=120, lookback=1)["m1"]
    assert rows["obs"].shape[1] == rows["seq_lens"].max() == 9
    assert ("state_in" in rows, "state_out" in rows) == (True, False)
    replay.update_priorities({"m1": (rows["batch_indexes"], np.full(rows["obs"].shape, 5))})
    assert {weight for (weight,) in table(replay, "weights", module="m1")} == {1}


def test_statistics_are_those_of_one_buffer():
    one, many = (buffer.stats(debug=True)["policy_m0"] for buffer in uneven())
    for name in ("num_entries", "fill", *(name for name in one if name.startswith("priority"))):
        assert many[name] == pytest.approx(one[name]), name


def test_ids_that_have_lost_their_shard_are_refused():
    _, replay = uneven(replay_mode="synchronized")
    update = replay.sample_joint(9)["batch_indexes"].astype(np.int32), np.ones(9)
    for arguments in (update, [{"m0": update}]):
        with pytest.raises(ValueError, match="keep them as int64"):
            replay.update_priorities(*arguments)


def test_a_sample_of_episodes_has_its_spaces_and_takes_errors_in_order():
    one, many = uneven()
    for buffer in (one, many):
        sample = buffer.sample(3000, modules_to_sample=["m1"])
        buffer.update_priorities([own.get_observations(0) for own in sample], "m1")
    np.testing.assert_allclose(*(table(own, "obs", "weights", module="m1") for own in (one, many)))
    many.add(chunk(0, 1, action_space=Discrete(7)))
    assert [own.action_space for own in many.sample(5, P)] == [Discrete(7)] * 5


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_errors_on_sequences_reach_their_steps_in_every_shard(mode):
    found = []
    for buffer in uneven(replay_mode=mode):
        rows = buffer.sample_batch(20_000, **SEQUENCES)["m0"]
        errors = np.where(rows["batch_indexes"] < 0, np.nan, rows["obs"] // 1000 + 0.5)
        buffer.sample_batch(10, **SEQUENCES)
        with pytest.raises(ValueError, match="finite"):
            buffer.update_priorities({"m0": (rows["batch_indexes"], errors * np.inf)})
        buffer.update_priorities({"m0": (rows["batch_indexes"], errors)})
        found.append(table(buffer, "obs", "weights", module="m0"))
    np.testing.assert_allclose(*found)
    assert len({weight for _, weight in found[0]}) > 4


def test_joint_errors_reach_every_shard():
    found = []
    for buffer in uneven(replay_mode="synchronized"):
        batch = buffer.sample_sequences(3000, 2)
        buffer.update_priorities(batch["batch_indexes"], batch["obs"][:, :-1, 0] // 1000 + 1)
        found.append(table(buffer, "obs", "weights", module="m0"))
    np.testing.assert_allclose(*found)


def test_an_episodes_chunks_join_on_one_shard_whoever_sends_them():
    replay = sharded_episodes(3)
    other = ray.get(ray.put(replay))
    for start, user in enumerate([replay, other, replay, other]):
        end = "terminated" if start == 3 else None
        user.add([chunk(start, start + 1, f"e{n}", base=10 * n, end=end) for n in range(9)])
    assert all(replay.stats()[f"shard_{n}"]["fill"] for n in range(3))
    assert (len(replay), replay.num_added) == (36, 36)
    expected = [(10 * n + t, 10 * n + 4, 4 - t, True) for n in range(9) for t in range(4)]
    assert table(other, "obs", "new_obs", "n_step", "terminateds", n_step=9) == expected


def with_ids(batch, log):
    """`batch` with the ids of `log` in the place of the shards', which its states tell."""
    states = batch["state"]
    if "loss_mask" in batch:
        states = states[range(len(states)), batch["loss_mask"].argmax(1)]
    by_state = {step.state[0]: step.id for step in log}
    return world.plain(batch) | {"batch_indexes": [by_state[state[0]] for state in states]}


@pytest.mark.filterwarnings("ignore:No step of the agents")
@pytest.mark.parametrize("state_in", ["obs", "infos"])
def test_teams_that_shrink_and_grow_while_the_number_of_shards_changes(state_in, tmp_path):
    rng, log, agents = np.random.default_rng(0), [], world.AGENTS
    replay = sharded_episodes(2, 3000, replay_mode="synchronized", state_key="state")
    envs = [chunks_without_end(rng, state_in) for _ in range(3)]
    for turn in range(1, 49):
        chunks = [next(envs[env]) for env in rng.integers(3, size=rng.integers(1, 4))]
        replay.add([own for own, _ in chunks])
        for step in (step for _, steps in chunks for step in steps):
            step.id = len(log)
            log.append(step)
        if turn % 16 == 0:
            replay.save(tmp_path / "replay")
            replay = load(tmp_path / "replay", num_shards=5 - len(replay.shards))
        if turn < 6 or turn % 4 == 0:
            assert len(replay) == replay.num_added == len(log)
            batch = with_ids(replay.sample_joint(40, 3, 0.5, agents=agents), log)
            world.assert_transitions(batch, log, agents, 3, 0.5)
            batch = with_ids(replay.sample_sequences(20, 3, 1, agents=agents), log)
            world.assert_sequences(batch, log, 0, agents, 3, 1)
    batch = with_ids(replay.sample_sequences(2000, agents=agents), log)
    assert sorted(set(batch["batch_indexes"])) == world.whole_episodes(log, 0)


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_another_number_of_shards_keeps_rows_priorities_and_the_default_priority(mode):
    one, many = uneven(replay_mode=mode)
    for buffer in (one, many):
        rows = buffer.sample_batch(3000)["m0"]
        buffer.update_priorities({"m0": (rows["batch_indexes"], rows["obs"] % 7 + 50)})
    fewer = sharded_episodes(2, 300, replay_mode=mode)
    fewer.set_state(many.get_state())
    assert [fewer.stats()[f"shard_{n}"]["fill"] * 150 for n in range(2)] in ([14, 13], [13, 14])
    for buffer in (one, fewer):
        buffer.add([named(team([1], base=50_000 + n), n + 2) for n in range(2)])
    for module in ("m0", "m1"):
        columns = "obs", "new_obs", "rewards", "terminateds", "weights"
        found = (table(own, *columns, module=module, n_step=2) for own in (one, fewer))
        np.testing.assert_allclose(*found)


def test_a_snapshot_gives_the_same_samples_and_takes_earlier_errors(tmp_path):
    _, replay = uneven()
    earlier = replay.sample_batch(50, **SEQUENCES)["m0"]
    replay.save(tmp_path / "replay")

    def go_on(replay):
        replay.update_priorities(earlier["obs"], "m0")
        return dict(replay.sample_batch(50, **SEQUENCES)["m0"])

    assert_same(go_on(replay), go_on(load(tmp_path / "replay")))


def test_the_oldest_steps_leave_and_a_smaller_buffer_takes_the_newest():
    replay = sharded_episodes(2, 12)
    for start in range(0, 10, 2):
        replay.add([chunk(start, start + 2, id_, base=100 * id_) for id_ in (1, 2)])
    assert table(replay, "obs") == [(100 * id_ + t,) for id_ in (1, 2) for t in range(4, 10)]
    smaller = sharded_episodes(3, 12)
    with pytest.warns(UserWarning, match="more than the 4 steps that it holds"):
        smaller.set_state(replay.get_state())
    smaller.add(chunk(10, 11, 1, base=100))
    expected = [(107, 4), (108, 3), (109, 2), (110, 1), (206, 4), (207, 3), (208, 2), (209, 1)]
    assert (table(smaller, "obs", "n_step", n_step=9), smaller.num_added) == (expected, 21)


def test_compressed_frames_come_back_from_any_number_of_shards(tmp_path):
    def film(id_):
        frames = np.tile(np.random.default_rng(id_).integers(256, size=(40, 40)), (24, 1, 1))
        frames[:, 0, :2] = [(id_, t) for t in range(24)]
        return np.lib.stride_tricks.sliding_window_view(frames.astype(np.uint8), 4, axis=0)

    replay = sharded_episodes(frame_stack=4, compress=True)
    replay.add([chunk(0, 20, id_, observations=list(film(id_))) for id_ in (1, 2, 3)])
    replay.save(tmp_path / "replay")
    for own in (replay, load(tmp_path / "replay", num_shards=3)):
        assert own.stats()[f"policy_{P}"]["est_size_bytes"] < 60 * 40 * 40 / 2
        rows = own.sample_batch(200)[P]
        for seen, following in zip(rows["obs"], rows["new_obs"], strict=True):
            id_, t = seen[0, :2, 0].tolist()
            np.testing.assert_array_equal([seen, following], film(id_)[t : t + 2])


def test_columns_are_cast_and_refused_as_in_one_buffer():
    replay = sharded_episodes()
    replay.add(chunk(0, 1, 2))
    replay.add(chunk(0, 1, 1, observations=[0.5, 1.5], extra_model_outputs={"note": [7]}))
    for _ in range(6):
        rows = replay.sample_batch(1, include_extra_model_outputs=True)[P]
        assert rows["obs"].dtype == rows["new_obs"].dtype == np.float32
        assert rows["note"].tolist() == [7 if rows["obs"][0] else 0]
    with pytest.raises(ValueError, match=r"module 'default_policy'.*'obs'.*shape"):
        replay.add([chunk(0, 1, 3), chunk(0, 1, 4, observations=list(np.ones((2, 3))))])
    assert len(replay) == 2


def test_a_data_set_is_stored_whole_or_not_at_all():
    replay, steps = sharded_episodes(capacity=40), np.arange(40.0)
    data = {"obs": steps, "new_obs": steps + 1, "actions": steps, "rewards": steps}
    with pytest.raises(ValueError, match="40"):
        replay.add_dataset(data | {"terminateds": [False] * 39})
    replay.add_dataset(data | {"terminateds": steps % 4 == 3})
    assert table(replay, "obs", "new_obs", n_step=9) == [(t, t // 4 * 4 + 4) for t in steps]
    with pytest.warns(UserWarning, match="more than the 20 steps that it holds"):
        replay.add_dataset(data | {"terminateds": steps == 39})


def test_options_that_shape_rows_take_effect():
    replay = sharded_episodes(modules_to_store=["m0"], store_others_as="m0")
    replay.add(team([2, 1]))
    assert table(replay, "obs", module="m0") == [(0,), (1,), (100,)]
    goals = [{"observation": [t], "achieved_goal": [t], "desired_goal": [9]} for t in range(3)]
    hindsight = {"reward_fn": lambda got, *_: -5.0 * np.ones(len(got)), "share": 1}
    replay = ray.get(ray.put(sharded_episodes(hindsight=hindsight)))
    replay.add(chunk(0, 2, observations=goals, end="truncated"))
    assert table(replay, "rewards") == [(-5,)]


def test_empty_shards_and_bad_requests_are_answered_as_by_one_buffer():
    replay = sharded_episodes(replay_mode="synchronized")
    assert (replay.sample(4), replay.sample_batch(4).policy_batches) == ([], {})
    with pytest.raises(ValueError, match="the buffer is empty"):
        replay.sample_joint(1)
    replay.add(chunk(0, 2))
    assert replay.sample_batch(9, batch_length_T=9, min_batch_length_T=5).policy_batches == {}
    with pytest.raises(ValueError, match="no finished episode"):
        replay.sample_sequences(1)
    with pytest.raises(ValueError, match="unknown module 'other'"):
        replay.sample(1, "other")
    with pytest.raises(ValueError, match="stores episodes, but got a batch"):
        replay.add(replay.sample_batch(1))


def test_what_shards_cannot_do_is_refused():
    class Mine(PrioritizedEpisodeReplayBuffer):
        def add(self, episodes):
            pass

    for options, message in [
        ({"type": Mine}, "never call Mine.add"),
        ({"demonstrations": "expert.parquet"}, "add_dataset"),
        ({"capacity": 1}, "at least num_shards"),
    ]:
        with pytest.raises(ValueError, match=message):
            sharded_episodes(**options)
    batches = ShardedReplay({}, 3)
    with pytest.raises(ValueError, match="sample_joint needs shards that hold episodes"):
        batches.sample_joint(1)
    episodes = sharded_episodes()
    for target, source in [(batches, episodes), (episodes, batches)]:
        with pytest.raises(ValueError, match="it is the state of a"):
            target.set_state(source.get_state())
    with pytest.raises(ValueError, match=r"a node with 2 of the shards.*GB of memory"):
        sharded_episodes(capacity=10**14).add(chunk(0, 1))


@pytest.mark.parametrize("request_", ["status", "mass", "share"])
def test_a_sample_starts_over_if_a_shard_is_lost_during_it(lose, request_):  # noqa: F811
    _, replay = uneven(replay_mode="synchronized")
    earlier = replay.sample_joint(500)
    lose(request_, "ActorDiedError")
    assert set(replay.sample_joint(500)["obs"][:, 0] // 1000) == {1, 4, 7, 10, 13}
    replay.update_priorities(earlier["batch_indexes"], np.ones(500))
    stats = replay.stats()
    assert (stats["lost_items"], stats["shard_restarts"]) == (14, 1)
    assert stats["stale_updates"] == sum(earlier["obs"][:, 0] // 1000 == 3)


@pytest.mark.slow
def test_an_episode_goes_on_elsewhere_while_its_shard_is_replaced(monkeypatch):
    monkeypatch.undo()
    replay = sharded_episodes()
    replay.add(chunk(0, 2, 2))
    earlier = replay.sample_batch(8, batch_length_T=2)[P]
    kill(replay.shards[0])
    replay.add(chunk(2, 4, 2))
    until(lambda: replay.stats()["num_shards_up"] == 2)
    replay.add(chunk(4, 6, 2, end="terminated"))
    replay.update_priorities({P: (earlier["batch_indexes"], earlier["obs"] + 99)})
    rows = table(replay, "obs", "new_obs", "terminateds", "weights", n_step=9)
    assert rows == [(2, 4, False, 1), (3, 4, False, 1), (4, 6, True, 1), (5, 6, True, 1)]
    replay.close()
