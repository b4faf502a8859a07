"""Modules and agents that come and go."""

import cProfile
import json
import pickle
import re
import tracemalloc

import cloudpickle
import numpy as np
import pytest
from gymnasium.spaces import Discrete

from rllib_mabuffers import load
from rllib_mabuffers.cli import main

from ..helpers import assert_same
from .helpers import CLASSES, chunk, prioritized, table, team


def turn(buffer, module, steps, length=10, obs=None, agent=None):
    """One module plays alone for `steps` steps. By default its observations are 128 floats."""
    for _ in range(steps // length):
        base = buffer.get_added_timesteps()
        made = obs or (lambda t: np.full(128, t, np.float32))
        seen = [made(base + t) for t in range(length + 1)]
        ids = {"module_id": module, "agent_id": module if agent is None else agent}
        buffer.add(chunk(0, length, str(base), end="terminated", observations=seen, **ids))


def on_disk(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
@pytest.mark.parametrize("lingering", [False, True])
def test_memory_and_disk_follow_the_rows_held(mode, lingering, tmp_path):
    """Each module fills the buffer in turn. Those that linger go on playing a few steps."""
    taken = {}
    for place in (tmp_path, None):  # By the second, the kernels are compiled.
        buffer = prioritized(3000, replay_mode=mode, storage_dir=place)
        tracemalloc.start()  # It sees arrays of up to 2 MB, and these are smaller.
        for module in range(10):
            turn(buffer, module, 2500, length=50)
            for earlier in range(module * lingering):
                turn(buffer, earlier, 10)
        taken[place] = tracemalloc.get_traced_memory()[0] if place is None else on_disk(place)
        tracemalloc.stop()
    assert len(buffer.get_module_ids()) == (10 if lingering else 2)
    assert max(taken.values()) < 3 * 3000 * 512


def test_frames_of_evicted_modules_are_used_again():
    def stack(t):
        return np.full((4, 4, 4), np.arange(t, t + 4), np.int64)

    buffer = prioritized(400, frame_stack=4)
    for module in range(10):
        turn(buffer, module, 390, obs=stack)
        turn(buffer, module // 2, 10, obs=stack)
    (frames,) = buffer.get_state()["frames"]
    assert frames["shape"][0] < 3 * 400
    for rows in buffer.sample_batch(500, n_step=2).policy_batches.values():
        for obs, new_obs, steps in zip(rows["obs"], rows["new_obs"], rows["n_step"], strict=True):
            assert_same((obs, new_obs), (stack(obs.min()), stack(obs.min() + steps)))


def test_a_running_episode_and_its_priorities_outlast_the_shrinking_of_its_module():
    buffer = prioritized(600)
    turn(buffer, "m", 600, length=1, obs=np.float32)
    for t in range(10):
        buffer.add(chunk(t, t + 1, "long", base=9000, module_id="m"), weight=t + 2)
        turn(buffer, "other", 59, length=59, obs=np.float32)
        twin = pickle.loads(pickle.dumps(buffer))
        assert_same(twin.sample_batch(9, n_step=3), buffer.sample_batch(9, n_step=3))
    assert buffer.priorities("m").tolist() == list(range(2, 12))
    found = table(buffer, "obs", "new_obs", module="m", n_step=4)
    assert found == [(9000 + t, 9000 + min(t + 4, 10)) for t in range(10)]
    assert buffer.stats()["policy_m"]["est_size_bytes"] < 10_000


@pytest.mark.parametrize("saved", [False, True])
def test_a_module_that_was_wholly_evicted_comes_back_under_new_ids(saved, tmp_path):
    buffer = prioritized(10)
    turn(buffer, "old", 10)
    buffer.update_priorities({"old": ([0], [7])})
    buffer.sample(3)
    turn(buffer, "new", 10)
    buffer.sample(3)
    if saved:
        buffer.save(tmp_path / "buffer")
        buffer = load(tmp_path / "buffer")
    buffer.update_priorities([1, 1, 1], "old")
    assert (buffer.get_module_ids(), len(buffer.priorities("old"))) == (["new"], 0)
    turn(buffer, "old", 5, length=5, obs=np.float32)
    buffer.update_priorities({"old": ([9], [1])})
    assert table(buffer, "batch_indexes", module="old") == [(id_,) for id_ in range(10, 15)]
    assert buffer.priorities("old").tolist() == [7] * 5
    assert buffer.stats()["policy_old"]["dropped_updates"] == 4
    assert (buffer.get_added_timesteps("old"), buffer.get_num_episodes_evicted("old")) == (15, 1)


@pytest.mark.parametrize("report_every", [1, 2000])
def test_metrics_and_states_follow_the_agents_held(report_every):
    buffer, sizes = prioritized(20), []
    for agent in range(1, 401):
        turn(buffer, "m", 5, length=5, obs=np.float32, agent=f"agent {agent}")
        buffer.sample(4)
        if agent % report_every == 0 or agent in (100, 400):
            metrics = buffer.get_metrics()
            sizes.append((len(cloudpickle.dumps(metrics)), len(pickle.dumps(buffer.get_state()))))
    assert set(metrics["num_agent_steps_added"]) == {f"agent {n}" for n in range(397, 401)}
    assert (np.array(sizes[-1]) < 1.2 * np.max(sizes[:100][:-1], axis=0)).all()
    found = table(buffer, "obs", "agent_id", module="m", include_ids=True)
    assert found == [(obs, f"agent {obs // 5 + 1}") for obs in range(1980, 2000)]


def test_metrics_count_a_modules_last_eviction_and_then_leave_it_out():
    buffer, evicted = prioritized(10), []
    for module in "abb":
        turn(buffer, module, 10)
        figures = buffer.get_metrics()["num_module_steps_evicted"]
        evicted.append({name: figure.peek() for name, figure in figures.items()})
    assert evicted == [{"a": 0}, {"a": 10, "b": 0}, {"b": 10}]


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_a_modules_fill_is_its_own_and_inspect_agrees(mode, tmp_path, capsys):
    buffer = prioritized(1000, replay_mode=mode)
    turn(buffer, "many", 1200)
    turn(buffer, "few", 70)
    stats = buffer.stats()
    assert (stats["fill"], stats["policy_few"]["fill"]) == (1, 0.07)
    assert stats["policy_few"]["num_entries"] == 70
    buffer.save(tmp_path / "buffer")
    main(["inspect", str(tmp_path / "buffer"), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["fill"], summary["policies"]["few"]["fill"]) == (1, 0.07)
    main(["inspect", str(tmp_path / "buffer")])
    text = capsys.readouterr().out
    assert re.findall(r"(?i)fill [\d.]+%", text) == ["Fill 100.0%"]
    assert "few: 70 rows" in text


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("given", [["m0"], "m0", {"m0"}])
def test_other_modules_rows_are_dropped(kind, given):
    buffer = kind(modules_to_store=given)
    buffer.add([team([2, 3]), team([1, 1], {0: "added later", 1: "m0"})])
    buffer = pickle.loads(pickle.dumps(buffer))
    buffer.add(team([1, 1], base=1000))
    assert buffer.get_module_ids() == ["m0"]
    assert table(buffer, "obs", module="m0") == [(0,), (1,), (100,), (1000,)]


@pytest.mark.parametrize("options", [{"modules_to_store": ["m0"]}, {}])
def test_other_modules_rows_are_stored_as_the_main_ones(options):
    buffer = prioritized(store_others_as="m0", **options)
    buffer.add(team([2, 2, 1]), weight={"m0": 3})
    assert table(buffer, "obs", "new_obs", "agent_id", module="m0", n_step=2, include_ids=True) == [
        (0, 2, 0), (1, 2, 0), (100, 102, 1), (101, 102, 1), (200, 201, 2),
    ]  # fmt: skip
    assert {episode.module_id for episode in buffer.sample(9)} == {"m0"}
    assert buffer.priorities().tolist() == [3] * 5


def test_a_module_that_is_kept_is_not_stored_as_another():
    buffer = prioritized(modules_to_store=["m0", "m1"], store_others_as="m0")
    buffer.add(team([1, 2, 4]))
    assert [buffer.get_num_timesteps(module) for module in ("m0", "m1", "m2")] == [5, 2, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_store": []},
        {"modules_to_store": len},
        {"store_others_as": False},
        {"store_others_as": ["a", "b"]},
    ],
)
def test_senseless_choices_of_modules_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        prioritized(**options)


def test_a_misspelled_module_to_store_is_noticed():
    with pytest.warns(UserWarning, match=r"Nothing has been stored.*\['mian'\]"):
        turn(prioritized(modules_to_store=["mian"]), "main", 500)


def test_ids_say_whose_step_a_row_is():
    buffer = prioritized(5)
    buffer.add([team([2]), team([2], base=10), team([3, 1], dict.fromkeys(range(2), "m0"), 20)])
    assert table(buffer, "obs", "eps_id", "agent_id", "t", module="m0", include_ids=True) == [
        (10, 1, 0, 0), (11, 1, 0, 1), (20, 2, 0, 0), (21, 2, 0, 1), (22, 2, 0, 2), (120, 2, 1, 0),
    ]  # fmt: skip
    batch = buffer.sample_batch(99, batch_length_T=3, lookback=1, include_ids=True)["m0"]
    names = ("eps_id", "agent_id", "t")
    episode, agent, t = (batch[name][batch["loss_mask"]] for name in names)
    assert (batch["obs"][batch["loss_mask"]] == 10 * episode + 100 * agent + t).all()
    for each in buffer.sample(9, include_ids=True):
        episode, agent, t = (each.get_extra_model_outputs(name, 0) for name in names)
        assert each.get_observations(0) == 10 * episode + 100 * agent + t


def test_the_modules_to_sample_may_be_one_id_or_none():
    buffer = prioritized()
    buffer.add(team([1, 1], {0: 0, 1: 1}))
    assert list(buffer.sample_batch(1, modules_to_sample=0).policy_batches) == [0]
    assert buffer.sample(1, modules_to_sample=[]) == []


def test_env_steps_of_modules_that_are_not_sampled_do_not_crowd_out_the_others():
    buffer = prioritized(1000, replay_mode="synchronized")
    buffer.add(team([2], {0: "trained"}), weight=1e-9)
    buffer.update_priorities({"trained": ([1], [3e-9])})
    turn(buffer, "frozen", 900, obs=np.float32)
    rows = buffer.sample_batch(4000, modules_to_sample=["trained"])["trained"]
    assert np.bincount(rows["batch_indexes"]) == pytest.approx([1000, 3000], abs=100)
    assert rows["weights"] == pytest.approx(np.array([1, 1 / 3])[rows["batch_indexes"]])


def test_rows_of_another_space_cannot_be_stored_as_the_main_modules():
    buffer = prioritized(store_others_as="main")
    buffer.add(chunk(0, 1, module_id="main", action_space=Discrete(2)))
    with pytest.raises(ValueError, match=r"'other' has the action space.*store_others_as='main'"):
        buffer.add(chunk(0, 1, "b", module_id="other", action_space=Discrete(5)))


@pytest.mark.parametrize("replay_mode", ["independent", "synchronized"])
def test_updating_one_module_takes_the_same_calls_however_many_there_are(replay_mode):
    def calls(modules):
        buffer = prioritized(replay_mode=replay_mode)
        buffer.add([chunk(0, 1, str(n), module_id=n, agent_id=n) for n in range(modules)])
        update = {0: ([0], [1.0])}
        buffer.update_priorities(update)  # Loads the kernels.
        with cProfile.Profile() as profile:
            buffer.update_priorities(update)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(100) < calls(2) + 50
