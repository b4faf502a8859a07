"""What `StepReplay` makes of uneven, unusual and wrong input."""

import threading

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from rllib_mabuffers import StepReplay, load
from rllib_mabuffers.core.common import options

from ..storage.test_frames import stacks
from .helpers import assert_refused, held

NO = np.zeros(2, bool)


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(options.warn_once, "_given", set())


def vector(t, **changes):
    obs = np.array([[t, 0, 0], [t, 1, 1]], np.float32)
    step = {"obs": obs, "actions": np.array([0, 1]), "rewards": np.ones(2)}
    new_obs = obs + np.array([1, 0, 0], np.float32)
    return step | {"new_obs": new_obs, "terminateds": NO, "truncateds": NO} | changes


def team(t, agents="ab", ends="", **changes):
    def each(value):
        return dict.fromkeys(agents, value)

    step = {
        "obs": each([t, t]),
        "actions": each(1),
        "rewards": each(1),
        "new_obs": each([t + 1] * 2),
    }
    return (
        step | {"terminateds": {a: a in ends for a in agents}, "truncateds": each(False)} | changes
    )


def by_id(replay, *args, **kwargs):
    return {name: values.tolist() for name, values in held(replay, *args, **kwargs).items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((3, 3))}, r"obs has shape \(3, 3\), expected \(num_envs=2"),
        ({"new_obs": np.zeros((2, 4))}, r"new_obs has shape \[4\]"),
        ({"obs": np.zeros((2, 4)), "new_obs": np.zeros((2, 4))}, "column 'obs' has rows of shape"),
        ({"actions": np.zeros((2, 2))}, "column 'actions' has rows of shape"),
        ({"actions": [[1], [1, 2]]}, "actions must be an array"),
        ({"actions": None}, "actions must be an array"),
        ({"rewards": np.ones((2, 1))}, r"rewards has shape \(2, 1\)"),
        ({"rewards": {"a": 1}}, "need agents="),
        ({"terminateds": [0.5, 0]}, "terminateds must be true or false"),
        ({"truncateds": {}}, "truncateds must be numbers"),
        ({"terminateds": [True, False]}, "final_obs"),
        ({"terminateds": [0, 1], "infos": {"final_obs": np.array([1, None])}}, "final_obs"),
        ({"terminateds": [0, 1], "infos": {"final_obs": np.zeros((2, 2))}}, "final_obs.* shape"),
        ({"state": np.zeros(2)}, "both state and new_state"),
        ({"state": np.zeros(2), "new_state": np.zeros(2)}, "all steps or none"),
        ({"weights": np.ones(2)}, "give weight="),
        ({"weight": [1, 2, 3]}, "one for each env"),
        ({"weight": -1}, "weight must be finite"),
        ({"logp": np.zeros(3)}, "logp has shape"),
        ({"alive": NO}, "agents="),
        ({"mask": np.ones((2, 3)), "new_mask": np.ones((2, 4))}, "new_mask has shape"),
        ({"obs": np.zeros((1, 3))}, "give env_ids"),
        ({"env_ids": [1]}, r"expected \(len\(env_ids\)=1"),
        *(({"env_ids": ids}, "env_ids must be") for ids in ([0, 0], [1, 2], [-1, 0], [0.0, 1.0])),
        ({"env_ids": [True]}, "env_ids must be"),
        ({"terminateds": [0, 1], "infos": [{"final_obs": np.zeros(3)}]}, "infos has 1 entries"),
        ({"terminateds": [1, 0], "infos": {"final_obs": np.zeros((1, 3))}}, "entry for each env"),
    ],
)
def test_a_wrong_vector_step_is_refused_by_name_and_changes_nothing(changes, message):
    replay = StepReplay(9, num_envs=2, autoreset="same_step", alpha=1)
    replay.add(**vector(0))
    with pytest.warns(UserWarning, match="differs") if "column 'obs" in message else np.errstate():
        assert_refused(replay, vector(1, **changes), message)
    replay.add(**vector(1))
    assert by_id(replay, 5)["n_step"] == [2, 2, 1, 1]


@pytest.mark.parametrize("name", ["obs", "rewards", "new_obs", "terminateds", "truncateds"])
def test_a_missing_or_unknown_agent_is_named(name):
    replay = StepReplay(9, agents=["a", "b"])
    replay.add(**team(0))
    assert_refused(replay, team(1, **{name: team(1, "a")[name]}), f"{name} has no value.* 'b'")
    if "obs" not in name:  # Observations may have further keys.
        assert_refused(replay, team(1, **{name: team(1, "abx")[name]}), f"{name} has the unkn.*'x'")
    assert_refused(replay, team(1, "x"), "unknown agents .'x'")
    assert_refused(replay, team(1, actions={"a": 1, "b": [1, 2]}), r"'actions'.*'b': \[2\]")


@pytest.mark.parametrize(
    "wrong",
    [
        {"autoreset": "sometimes"}, {"autoreset": True}, {"agents": []}, {"agents": ["a", "a"]},
        {"agents": {"team": ["a"]}}, {"num_envs": 0}, {"alpha": -1},
        {"num_envs": 10, "autoreset": None},
    ],
)  # fmt: skip
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        StepReplay(9, **wrong)


def test_options_as_people_type_them():
    for mode in (AutoresetMode.NEXT_STEP, "NextStep", "next-step"):
        replay = StepReplay("1e3", num_envs="2", autoreset=mode, alpha="6e-1", seed=0)
        plain = StepReplay(1000, num_envs=2, autoreset="next_step", alpha=0.6, seed=0)
        assert replay.get_state() == plain.get_state()
    with pytest.warns(UserWarning, match="ignores beta"):
        StepReplay(9, beta=1)
    with pytest.warns(UserWarning, match="ignores weight"):
        StepReplay(9, num_envs=2, autoreset=None).add(**vector(0), weight=2)


def test_an_agent_that_sits_out_or_ends_without_acting():
    replay = StepReplay(9, agents=["a", "b"])
    replay.add(**team(0))
    with pytest.warns(UserWarning, match=r"\['b'\] got a reward"):
        replay.add(**team(1, "a", rewards={"a": 1, "b": 2}))
    replay.add(**team(2))
    replay.add(**team(3, "a", "a", terminateds={"a": True, "b": True}))
    found = by_id(replay, 9, 1)
    assert found["n_step"] == [[4, 1], [3, 0], [2, 1], [1, 0]]
    assert found["terminateds"] == [[True, False], [True, False], [True, True], [True, False]]
    assert replay.sample_sequences(1)["alive"][0].T.tolist() == [[1, 1, 1, 1], [1, 0, 1, 0]]


def test_arrays_with_an_agent_axis_whose_end_flags_stay_set_and_a_reset_step():
    replay = StepReplay(9, num_envs=1, agents=["a", "b"], autoreset="next_step")
    for t, ends in enumerate([[0, 1], [0, 1], [1, 1], [0, 0], [0, 0]]):
        rewards = [[1, t in (0, 4)]]
        replay.add([[t, t]], [[0, 0]], rewards, [[t + 1] * 2], [ends], [False])
    found = by_id(replay, 9, 1)
    assert found["obs"] == [[0, 0], [1, 0], [2, 0], [4, 4]]
    assert found["rewards"] == [[3, 1], [2, 0], [1, 0], [1, 1]]


def test_the_teams_flags_end_every_agent():
    replay = StepReplay(9, agents=["a", "b"])
    replay.add(**team(0, ends="a", truncateds={"__all__": True}))
    replay.add(**team(5, terminateds=True, truncateds=False))
    found = by_id(replay, 9)
    assert (found["terminateds"], found["truncateds"]) == ([[1, 0], [1, 1]], [[0, 1], [0, 0]])
    assert replay.sample_sequences(9)["loss_mask"].shape == (9, 1)


@pytest.mark.parametrize("says_so", [True, False])
def test_an_agent_that_respawns_as_the_last_other_one_dies_stays_in_the_episode(says_so):
    replay = StepReplay(9, agents=["a", "b"])
    replay.add(**team(0, ends="a"))
    flags = {"b": True} | ({"a": False} if says_so else {})
    replay.add(**team(1, "b", terminateds=flags, new_obs={"a": [2, 2], "b": [9, 9]}))
    replay.add(**team(2, "a", "a"))
    replay.add(**team(7))
    assert [len(episode["obs"]) for episode in replay.iter_episodes()] == [3, 1]
    assert replay.sample_sequences(1)["alive"][0].T.tolist() == [[1, 0, 1], [1, 1, 0]]
    assert by_id(replay, 9)["n_step"] == [[1, 2], [0, 1], [1, 0], [1, 1]]


def test_a_dead_agent_that_is_still_observed_does_not_join_two_episodes():
    replay = StepReplay(9, agents=["a", "b"])
    for t in (0, 10):
        replay.add(**team(t, ends="a"))
        replay.add(**team(t + 1, "b", "b", new_obs=team(t + 1)["new_obs"]))
    assert [len(episode["obs"]) for episode in replay.iter_episodes()] == [2, 2]


@pytest.mark.parametrize("name", ["rewards", "actions", "bonus"])
def test_only_end_flags_can_be_the_whole_teams(name):
    step = team(0, **{name: {"a": 1, "b": 1, "__all__": 5}})
    assert_refused(StepReplay(9, agents=["a", "b"]), step, f"{name} has the key '__all__'")


def test_further_keys_in_a_teams_observations_are_passed_over():
    replay, plain = (StepReplay(9, agents=["a", "b"], seed=0) for _ in range(2))
    for t in range(3):
        step = team(t, ends="ab" * (t == 1))
        plain.add(**step)
        replay.add(**step | {name: step[name] | {"common": "x"} for name in ("obs", "new_obs")})
    assert replay.get_state() == plain.get_state()


def test_an_update_of_a_uniform_buffer_warns_once():
    replay = StepReplay(9)
    replay.add(0, 0, 0, 1, False, False)
    with pytest.warns(UserWarning, match="no effect, since alpha is 0") as caught:
        [replay.update_priorities([0], [2.0]) for _ in range(3)]
    assert len(caught) == 1


def test_dicts_by_agent_with_an_env_axis_and_final_observations():
    replay, obs = StepReplay(9, num_envs=2, agents=["a"], autoreset="same_step"), [1.0, 2.0]
    infos = [{}, {"final_obs": {"a": 9.5}}]
    replay.add({"a": obs}, {"a": [0, 1]}, {"a": obs}, {"a": [3.0, 4.0]}, {"a": [0, 1]}, NO, infos)
    assert by_id(replay)["new_obs"] == [[3.0], [9.5]]


def test_an_observation_that_repeats_or_is_nan_goes_on_and_a_one_step_episode_is_kept():
    replay = StepReplay(9, autoreset="next_step")
    for ends in (False, False, True, True):
        replay.add(np.float32("nan"), 0, 1, np.float64("nan"), ends, False)
    assert by_id(replay, 9)["n_step"] == [3, 2, 1, 1]
    assert replay.sample(9)["new_obs"].dtype == np.float32


def test_it_copies_its_input_and_stores_further_columns_and_weights():
    replay, step = StepReplay(9, num_envs=2, autoreset=None, alpha=1, beta=1), vector(0)
    replay.add(**step, logp=[0.5, 0.25], name=["x", "yy"], note=[{"k": 1}, {}], weight=[1, 4])
    step["obs"][:], step["new_obs"][:] = -1, -1
    found = by_id(replay)
    assert (found["obs"], found["new_obs"]) == (
        vector(0)["obs"].tolist(),
        vector(1)["obs"].tolist(),
    )
    assert (found["logp"], found["name"]) == ([0.5, 0.25], ["x", "yy"])
    assert (found["note"], found["weights"]) == ([{"k": 1}, {}], [1, 0.25])
    replay.update_priorities([1], [-2])
    assert replay.priorities() == pytest.approx([1, 2], abs=1e-5)
    assert replay.stats(debug=True)["priority_min"] == 1


def test_frames_are_stored_once_and_on_disk(tmp_path):
    obs = stacks(201, shape=(16, 16, 1))
    replay = StepReplay(150, frame_stack=4, storage_dir=tmp_path / "files", seed=0)
    for t in range(200):
        replay.add(obs[t], t, 0, obs[t + 1], t % 50 == 49, False)
    assert replay.stats()["est_size_bytes"] < 150 * 400
    assert list((tmp_path / "files").iterdir())
    replay.save(tmp_path / "replay")
    batch = load(tmp_path / "replay", storage_dir=tmp_path / "files").sample(500, n_step=2)
    assert (batch["obs"] == obs[batch["actions"]]).all()
    assert (batch["new_obs"] == obs[batch["actions"] + batch["n_step"]]).all()


def test_a_snapshot_opens_for_other_envs_and_more_agents(tmp_path):
    replay = StepReplay(9, agents=["a", "b"])
    replay.add(**team(0))
    replay.save(tmp_path / "replay")
    wider = load(tmp_path / "replay", agents=["c", "b", "a"])
    wider.add(**team(7, "ac"))
    assert by_id(wider, 9)["n_step"] == [[0, 1, 1], [1, 0, 1]]
    with pytest.raises(ValueError, match="this buffer has agents"):
        load(tmp_path / "replay", agents=["a"])


def test_tensors_go_in_and_come_out():
    replay = StepReplay(9, num_envs=2, autoreset=None, alpha=1)
    step = {name: torch.as_tensor(values) for name, values in vector(0).items()}
    step["obs"].requires_grad_()
    replay.add(**step, name=["x", "y"])
    batch = replay.sample(4, device="cpu")
    assert batch["rewards"].dtype == batch["weights"].dtype == batch["obs"].dtype == torch.float32
    assert (batch["terminateds"].dtype, batch["name"].dtype.kind) == (torch.bool, "U")
    replay.update_priorities(batch["batch_indexes"], batch["obs"][:, 0].requires_grad_() + 3)
    assert replay.priorities().max() == pytest.approx(3)
    with pytest.raises(ValueError, match="device 'gpu'"):
        replay.sample(4, device="gpu")


def sampling_threads():
    return [thread for thread in threading.enumerate() if "batches" in thread.name]


def test_batches_are_the_samples_and_their_thread_ends_with_them():
    replay, twin = (StepReplay(99, num_envs=2, autoreset=None, seed=0) for _ in range(2))
    for t in range(20):
        replay.add(**vector(t)), twin.add(**vector(t))
    batches = replay.batches(8, prefetch=3, n_step=2, device="cpu")
    for batch in [next(batches) for _ in range(9)]:
        expected = twin.sample(8, n_step=2, device="cpu")
        assert all(torch.equal(batch[name], values) for name, values in expected.items())
    assert len(sampling_threads()) == 1
    del batches
    assert not sampling_threads()
    assert next(replay.batches(8, length=3, burn_in=1))["obs"].shape == (8, 5, 3)


def test_an_error_on_the_thread_reaches_the_caller():
    with pytest.raises(ValueError, match="empty"):
        next(StepReplay(9).batches(4))
    assert not sampling_threads()
    with pytest.raises(TypeError, match="n_steps"):
        StepReplay(9).batches(4, n_steps=2)
    with pytest.raises(ValueError, match="prefetch"):
        StepReplay(9).batches(4, prefetch=1000)


def test_batches_stay_whole_beside_adds():
    replay = StepReplay(50, num_envs=2, autoreset=None, alpha=1)
    replay.add(**vector(0))
    for t, batch in zip(range(1, 300), replay.batches(16, n_step=3), strict=False):
        replay.add(**vector(t))
        replay.update_priorities(batch["batch_indexes"], batch["n_step"])
        assert (batch["new_obs"][:, 0] - batch["obs"][:, 0] == batch["n_step"]).all()
        assert (batch["obs"][:, 0] == batch["batch_indexes"] // 2).all()
