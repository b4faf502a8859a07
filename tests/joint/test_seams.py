"""Where samples, priorities, eviction and interrupts meet."""

import copy
import functools
import itertools
from http import HTTPMethod

import numpy as np
import pytest

from rllib_mabuffers import PrioritizedEpisodeReplayBuffer, StepReplay, load

from ..episodes import helpers as episodes
from ..helpers import assert_same, is_interrupted
from .test_priorities import filled

P = episodes.P


def one_in_twenty_is_hard(kind):
    """100 episodes of 200 steps. A step's observation is its error."""
    errors = np.where(np.arange(100) % 20 == 0, 1, 0.001).repeat(200)
    ends = np.arange(len(errors)) % 200 == 199
    buffer = kind(len(errors), alpha=0.9, seed=0)
    columns = {"obs": errors, "new_obs": errors, "actions": 0 * ends, "rewards": errors}
    buffer.add_dataset(columns | {"terminateds": ends})
    return buffer


def test_priorities_steer_joint_sequences():
    replay = one_in_twenty_is_hard(StepReplay)
    for _ in range(100):
        batch = replay.sample_sequences(32, 80, 40)
        replay.update_priorities(batch["batch_indexes"], batch["obs"][:, :-1])
    assert (replay.sample_sequences(2000, 80, 40)["obs"][:, 0] == 1).mean() == pytest.approx(
        0.96, abs=0.02
    )


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_priorities_steer_an_agents_sequences(mode, with_ids):
    buffer = one_in_twenty_is_hard(
        functools.partial(PrioritizedEpisodeReplayBuffer, replay_mode=mode)
    )
    draw = functools.partial(buffer.sample_batch, batch_length_T=120)
    for _ in range(100):
        rows = draw(32 * 120)[P]
        update = [{P: (rows["batch_indexes"], rows["obs"])}] if with_ids else [rows["obs"], P]
        buffer.update_priorities(*update)
    assert (draw(200_000)[P]["obs"][:, 0] == 1).mean() == pytest.approx(0.96, abs=0.02)


@pytest.mark.parametrize("form", ["latest", "grid", "flat", "one each", "older"])
@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_steps_that_are_only_ever_burn_in_do_not_keep_their_first_priority(mode, form):
    buffer = episodes.prioritized(200, replay_mode=mode)
    buffer.add([episodes.chunk(0, 20, str(n), end="terminated") for n in range(10)])
    for _ in range(40):
        ids = buffer.sample_batch(80, batch_length_T=8, min_batch_length_T=3)[P]["batch_indexes"]
        errors = np.where(ids >= 0, 0.01, np.nan)
        if form == "older":
            buffer.sample_batch(5)
        shaped = {"flat": (ids.ravel(), errors.ravel()), "one each": (ids.max(1), errors[:, 3])}
        before = buffer.priorities()
        update = [errors, P] if form == "latest" else [{P: shaped.get(form, (ids, errors))}]
        buffer.update_priorities(*update)
        assert (before < 1).any() or (buffer.priorities() < 1).sum() > 2 * len(ids)
    assert buffer.priorities() == pytest.approx(0.01)


def test_stacked_batches_of_transitions_are_not_taken_for_sequences():
    buffer = episodes.prioritized()
    buffer.add(episodes.chunk(0, 4))
    buffer.update_priorities({P: ([[1, 0], [2, 3]], [[2, 1], [3, 4]])})
    assert buffer.priorities().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "parts",
    [[np.s_[:32], np.s_[32:]], [np.s_[::2], np.s_[1::2]], np.arange(64)[::-1].reshape(4, 16)],
    ids=["halves", "strides", "shuffled"],
)
@pytest.mark.parametrize("given_as", [np.asarray, list])
def test_errors_on_padding_never_count_in_a_part_of_a_sample(parts, given_as):
    replay = filled([3, 14, 7])
    batch = replay.sample_sequences(64, 10, 2)
    errors = np.where(batch["loss_mask"], 2, 1e6)
    for part in parts:
        replay.update_priorities(given_as(batch["batch_indexes"][part]), errors[part])
    assert replay.priorities().max() == 2
    if isinstance(parts[0], slice) and parts[0].step is None:
        assert set(replay.priorities()) == {2}


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("size", [1, 3, 32])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_part_of_an_older_sample_sets_only_steps_of_its_own_windows(device, size, by_step):
    replay, rng = filled([5, 9, 3, 23] * 5, capacity=200), np.random.default_rng(0)
    batches = [replay.sample_sequences(32, 6, 2, device=device) for _ in range(4)]
    for value, entries in enumerate((rng.permutation(32)[:size] for _ in range(60)), 2):
        batch = {name: values[entries] for name, values in batches[value % 4].items()}
        mask, before = np.asarray(batch["loss_mask"]), replay.priorities()
        errors = np.where(mask, value, np.nan) if by_step else np.full(size, value)
        replay.update_priorities(batch["batch_indexes"], errors)
        changed = set(np.flatnonzero(replay.priorities() != before))
        assert changed <= set(np.asarray(batch["obs"])[:, :-1][mask] - 1)
        assert by_step or changed >= set(batch["batch_indexes"].tolist())


def test_one_update_may_be_for_two_samples():
    replay = filled([2000], capacity=2000)
    batches = [replay.sample_sequences(4, 6, 2) for _ in range(2)]
    ids, obs, mask = (
        np.concatenate([b[n] for b in batches]) for n in ("batch_indexes", "obs", "loss_mask")
    )
    replay.update_priorities(ids, np.where(mask, 5, np.nan))
    assert set(np.flatnonzero(replay.priorities() == 5)) == set(obs[:, :-1][mask] - 1)


def test_time_major_errors_are_refused():
    buffer = episodes.prioritized()
    buffer.add(episodes.chunk(0, 50))
    ids = buffer.sample_batch(40, batch_length_T=4)[P]["batch_indexes"]
    for update in ([np.ones(ids.T.shape), P], [{P: (ids, np.ones(ids.T.shape))}]):
        with pytest.raises(ValueError, match="errors of shape"):
            buffer.update_priorities(*update)


def test_a_departed_teams_blanks_have_its_last_columns():
    replay = StepReplay(2, agents=["h", "p"])
    for t, action in enumerate([1, 0.5, None, None]):
        acted = {"h": 0} | ({} if action is None else {"p": action})
        obs, new_obs = ({"h": n, "p": [n, n]} for n in (t, t + 1))
        replay.add(obs, acted, acted, new_obs, {"h": False, "p": t == 1}, False)
    batch = replay.sample_joint(2, agents={"hunters": ["h"], "prey": ["p"]})
    assert_same(batch["actions"]["prey"], np.zeros((2, 1)))


def test_observations_whose_keys_need_pickle_open_again():
    replay = StepReplay(9)
    replay.add({HTTPMethod.GET: 1.0}, 0, 0, {HTTPMethod.GET: 2.0}, False, False)
    assert copy.deepcopy(replay).sample(1)["new_obs"] == {HTTPMethod.GET: 2}


@pytest.mark.parametrize("errors", [[9], [[9] * 4]])
@pytest.mark.parametrize("given_as", [np.asarray, list])
def test_an_episodes_update_is_not_taken_for_that_of_a_later_transition(errors, given_as):
    replay = filled([4])
    episode = replay.sample_sequences(1)["batch_indexes"]
    step = next(ids for ids in (replay.sample(1)["batch_indexes"] for _ in range(50)) if ids == 0)
    replay.update_priorities(given_as(episode), errors)
    assert replay.priorities().tolist() == [9] * 4
    replay.update_priorities(step, [5])
    assert replay.priorities().tolist() == [5, 9, 9, 9]


@pytest.mark.parametrize("method", ["sample_joint", "sample_sequences"])
def test_errors_on_a_dead_agent_of_another_team_are_ignored(method):
    replay = StepReplay(9, agents=["a", "b"], alpha=1, eps=0, seed=0)
    both = {"a": 0, "b": 0}
    replay.add(both, both, both, {"a": 1, "b": 1}, {"a": False, "b": True}, False)
    replay.add({"a": 1}, {"a": 0}, {"a": 0}, {"a": 2}, True, False)
    batch = getattr(replay, method)(30, agents={"x": ["a"], "y": ["b"]})
    alive = np.concatenate([batch["alive"]["x"], batch["alive"]["y"]], axis=-1)
    replay.update_priorities(batch["batch_indexes"], np.where(alive, 3, 100))
    assert replay.priorities().tolist() == [3, 3]


@pytest.mark.parametrize("loaded_capacity", [None, 3])
@pytest.mark.parametrize("method", ["sample_joint", "sample_sequences"])
def test_a_team_whose_rows_are_all_gone_is_not_alive(method, loaded_capacity, tmp_path):
    replay, teams = (
        StepReplay(9 if loaded_capacity else 3, agents=["h", "p"]),
        {"hunters": ["h"], "prey": ["p"]},
    )
    for t in range(6):
        obs, new_obs = ({"h": n, "p": {"seen": np.full(2, n, np.int8)}} for n in (t, t + 1))
        acted = dict.fromkeys("hp" if t == 0 else "h", 1)
        replay.add(obs, acted, acted, new_obs, {"h": t == 5, "p": True}, False)
    replay.save(tmp_path / "replay")
    replay = load(tmp_path / "replay", capacity=3)
    batch = getattr(replay, method)(5, 1, agents=teams)
    assert batch["alive"]["hunters"].all()
    assert not batch["alive"]["prey"].any()
    assert_same(
        batch["obs"]["prey"], {"seen": np.zeros((*batch["obs"]["hunters"].shape, 2), np.int8)}
    )


def test_a_team_that_never_had_rows_is_refused():
    replay = StepReplay(9, agents=["h", "p"])
    replay.add({"h": 0}, {"h": 0}, {"h": 0}, {"h": 1}, True, False)
    with pytest.raises(ValueError, match="shapes are not known"):
        replay.sample_joint(1, agents={"hunters": ["h"], "prey": ["p"]})


def whole_ones(buffer):
    return set(buffer.sample_sequences(200)["obs"][:, 0].ravel().tolist())


@pytest.mark.filterwarnings("ignore:An obs or state differs")
@pytest.mark.parametrize("how", ["reset", "restart"])
def test_an_episode_that_was_cut_off_is_not_whole(how, tmp_path):
    replay = filled([2])
    replay.add(10, 0, 0, 11, False, False)
    if how == "restart":
        replay.save(tmp_path / "replay")
        replay = load(tmp_path / "replay", num_envs=2, autoreset=None)
        replay.add([20, 30], [0, 0], [0, 0], [21, 31], [False] * 2, [True, False])
    else:
        replay.add(20, 0, 0, 21, False, True)
    assert whole_ones(replay) == {1, 20}


@pytest.mark.parametrize(
    "kind", [StepReplay, functools.partial(episodes.prioritized, replay_mode="synchronized")]
)
def test_the_unfinished_tail_of_a_data_set_is_not_whole(kind):
    buffer, steps = kind(99), np.arange(5.0)
    columns = {"obs": steps, "new_obs": steps + 1, "actions": steps, "rewards": steps}
    buffer.add_dataset(columns | {"terminateds": steps == 2})
    assert whole_ones(buffer) == {0}


def test_a_team_that_was_cut_off_as_one_agent_died_is_not_whole():
    replay, acted = StepReplay(9, agents=["a", "b"]), {"a": 0, "b": 0}
    with pytest.warns(UserWarning, match="differs"):  # noqa: PT031
        for start, a_ends in ((10, False), (20, True)):
            obs, new_obs = (dict.fromkeys("ab", n) for n in (start, start + 1))
            replay.add(obs, acted, acted, new_obs, {"a": a_ends, "b": not a_ends}, False)
        replay.add({"b": 21}, {"b": 0}, {"b": 0}, {"b": 22}, True, False)
    assert whole_ones(replay) == {20}


def test_an_interrupt_anywhere_in_a_sample_of_episodes_changes_no_later_draw():
    replay, expected = filled([2, 3], capacity=40), [0, 2]
    for turn in itertools.count():
        start = expected[-1] + 3
        for step in range(start, start + 3):
            replay.add(step + 1, 0, 0, step + 2, step == start + 2, False)
        expected = [first for first in (*expected, start) if first >= start + 3 - 40]
        was_interrupted = is_interrupted(lambda: replay.sample_sequences(4), turn + 1)
        counts = np.bincount(replay.sample_sequences(3000)["batch_indexes"])
        assert np.flatnonzero(counts).tolist() == expected
        assert counts.max() < 1.4 * 3000 / len(expected)
        if not was_interrupted:
            break
    assert turn > 50


@pytest.mark.filterwarnings("ignore:frame_stack=2 saves little")
@pytest.mark.parametrize(("saved", "loaded"), [(None, None), (2, 2), (None, 2)])
def test_a_smaller_capacity_frees_the_evicted_last_observations(saved, loaded, tmp_path):
    replay, rng = StepReplay(1000, frame_stack=saved), np.random.default_rng(0)
    for _ in range(500):
        frames = rng.integers(256, size=(20, 20, 4), dtype=np.uint8)
        for t in range(2):
            replay.add(frames[..., t : t + 2], 0, 0, frames[..., t + 1 : t + 3], t == 1, False)
    replay.save(tmp_path / "all")
    small = load(tmp_path / "all", capacity=20, frame_stack=loaded)
    small.save(tmp_path / "few")
    assert (tmp_path / "few").stat().st_size < (tmp_path / "all").stat().st_size / 20
    for kept, whole in zip(small.iter_episodes(), list(replay.iter_episodes())[-10:], strict=True):
        assert_same(kept, whole)


class Counted(int):
    """An agent's id that counts how often it is compared."""

    comparisons = 0
    __hash__ = int.__hash__

    def __eq__(self, other):
        Counted.comparisons += 1
        return int(self) == other


@pytest.mark.parametrize("kind", ["steps", "episodes"])
def test_asking_for_many_agents_compares_each_only_a_few_times(kind):
    count = 300
    if kind == "steps":
        buffer, values = StepReplay(9, agents=range(count)), np.zeros(count)
        buffer.add(values, values, values, values + 1, True, False)
    else:
        buffer = episodes.prioritized(replay_mode="synchronized")
        buffer.add(episodes.team([1] * count, dict.fromkeys(range(count), P)))
    Counted.comparisons = 0
    assert buffer.sample_joint(2, agents=list(map(Counted, range(count))))["alive"].all()
    assert 0 < Counted.comparisons < 10 * count
