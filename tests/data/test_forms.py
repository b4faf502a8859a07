"""The same data gives the same rows in every form, and all that a buffer gives out comes back."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_mabuffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer, StepReplay
from rllib_mabuffers.datasets import dataset

from ..helpers import assert_same
from ..joint import world
from . import forms, released
from .helpers import transitions

AGENTS = ["a", "b"]


def rows_in(buffer, *dropped):
    """Each row's values with their dtypes, less the ids that count from the buffer's start."""
    frame = buffer.to_pandas().drop(columns=["batch_indexes", *dropped])
    for name in {"eps_id", "env_step"} & set(frame):
        frame[name] = frame[name].rank(method="dense")
    rows = frame.sort_values(["env_step", "agent_id"], key=lambda own: own.map(repr))
    return [repr(sorted(row.items())) for row in rows.to_dict("records")], dict(frame.dtypes)


def outputs_of(buffer, directory):
    buffer.export(directory / "export")
    buffer.to_pandas().to_parquet(directory / "frame")
    pd.read_parquet(directory / "export").to_parquet(directory / "again")
    yield from (directory / name for name in ("export", "frame", "again"))
    yield from (pd.read_parquet(directory / name) for name in ("export", "frame"))
    yield pickle.loads(pickle.dumps(buffer.to_pandas()))


@pytest.mark.parametrize("seed", range(8))
def test_every_form_of_random_data_gives_the_same_rows(seed, tmp_path, monkeypatch):
    rng, agents = np.random.default_rng(seed), AGENTS if seed % 2 else None
    monkeypatch.setattr(dataset, "BLOCK_BYTES", [1500, 2500, 700, 8 << 20][seed % 4])
    runs = forms.random_runs(rng, agents)
    expected = forms.episodes_of(forms.joined(runs))
    for name, source, options in forms.all_forms(runs, agents, rng, tmp_path):
        replay = StepReplay(99, agents=agents, alpha=1)
        replay.add_dataset(source, **options)
        assert forms.episodes_of(replay.to_pandas()) == expected, name
    replay = StepReplay(99, agents=agents, alpha=1)
    replay.add_dataset(forms.joined(runs) | {"priority": 1 + forms.joined(runs)["eps_id"]})
    assert len(set(replay.sample_sequences(99)["batch_indexes"])) == len(expected)
    for source in outputs_of(replay, tmp_path):
        (again := StepReplay(99, agents=agents, alpha=1)).add_dataset(source)
        assert rows_in(again) == rows_in(replay)
    (again := StepReplay(99, agents=agents)).add_dataset(replay.iter_episodes())
    assert_same(list(again.iter_episodes()), list(replay.iter_episodes()))
    first, second = EpisodeReplayBuffer(99), EpisodeReplayBuffer(99)
    first.add_dataset(replay.iter_episodes())
    second.add_dataset(first.iter_episodes())
    assert forms.episodes_of(second.to_pandas()) == expected


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_the_size_of_blocks_changes_nothing(seed, has_state, has_next, new, monkeypatch):
    runs = forms.random_runs(np.random.default_rng(seed), None)
    table = forms.joined(runs, "eps_id", "t")
    table |= {
        "module_id": np.concatenate(
            [np.full(len(r["t"]), f"m{n // 2}") for n, r in enumerate(runs)]
        )
    }
    if has_state:
        table["state"] = np.arange(len(table["rewards"]))
        table["new_state"] = table["state"] + 1
    table = {name: own for name, own in table.items() if has_next or not name.startswith("new_")}
    options = {"state_key": "state"} if has_state and new.func is not StepReplay else {}
    found = []
    for size in (8 << 20, 300, 1):
        monkeypatch.setattr(dataset, "BLOCK_BYTES", size)
        (buffer := new(99, **options)).add_dataset(table)
        buffer.set_state(buffer.get_state())
        found.append((rows_in(buffer), len(list(buffer.iter_episodes()))))
    assert found[0] == found[1] == found[2]
    assert found[0][1] == len(runs)


def unlike_team():
    replay = StepReplay(5, agents=["a", 7], alpha=1)
    for t in range(7):
        obs, new_obs = (
            {"a": np.full((2, 3), n, np.uint8), 7: (np.float16([n]), {"x": n, 1: n > 2})}
            for n in (t, t + 1)
        )
        actions, rewards = {"a": t, 7: np.float32([t, 0.5])}, dict.fromkeys(obs, 1.0)
        further = {"note": dict.fromkeys(obs, "00é"), "logp": {"a": np.nan, 7: 0.5}}
        replay.add(obs, actions, rewards, new_obs, False, t == 3, weight=t + 1, **further)
    return replay, lambda: StepReplay(9, agents=["a", 7], alpha=1)


def observations_of_varying_size():
    episode = SingleAgentEpisode(
        observations=[np.arange(n) for n in (1, 2, 2, 3)],
        observation_space=gym.spaces.Sequence(gym.spaces.Discrete(9), stack=True),
        actions=[0, 1, 0],
        rewards=[1, 2, 3],
        infos=[{}, {"lives": 3}, {}, {"pair": (1, "é")}],
        len_lookback_buffer=0,
    )
    (buffer := PrioritizedEpisodeReplayBuffer(9)).add(episode)
    return buffer, lambda: PrioritizedEpisodeReplayBuffer(9)


@pytest.mark.parametrize("make", [unlike_team, observations_of_varying_size])
def test_what_a_table_has_no_type_for_comes_back(make, tmp_path):
    buffer, empty = make()
    for source in outputs_of(buffer, tmp_path):
        (again := empty()).add_dataset(source)
        assert rows_in(again) == rows_in(buffer)
    teams = {"agents": {"one": ["a"], "other": [7]}} if make is unlike_team else {}
    (again := empty()).add_dataset(buffer.iter_episodes(**teams))
    assert rows_in(again, "priority") == rows_in(buffer, "priority")


def test_a_frames_own_shapes_count_and_a_renamed_column_keeps_its(tmp_path):
    (replay := StepReplay(9)).add(
        *[np.arange(6).reshape(2, 3)] * 2, 0, np.ones((2, 3)), True, False, **{"a.b": 1}
    )
    frame = replay.to_pandas()
    replay.export(tmp_path / "export")
    renamed = pd.read_parquet(tmp_path / "export").rename(columns={"actions": "move"})
    for source, columns, expected in [
        (frame.assign(actions=[frame["actions"][0].T]), None, [[0, 3], [1, 4], [2, 5]]),
        (frame.assign(actions=[frame["actions"][0].ravel()]), None, [0, 1, 2, 3, 4, 5]),
        (renamed, {"actions": "move"}, [[0, 1, 2], [3, 4, 5]]),
    ]:
        (again := StepReplay(9)).add_dataset(source, columns=columns)
        batch = again.sample(1)
        assert (batch["actions"][0].tolist(), batch["a.b"]) == (expected, 1)


def test_a_frame_is_written_with_the_shapes_that_an_edit_gave_it(tmp_path):
    frame = released.team().to_pandas().query("agent_id == 'a'")
    frame = frame.assign(
        **{n: [cell.reshape(1, 4) for cell in frame[n]] for n in ("obs", "new_obs")}
    )
    frame.assign(depth=[np.ones((2, 1))] * 4).to_parquet(tmp_path, partition_cols=["module_id"])
    (replay := StepReplay(9, agents=["a"])).add_dataset(tmp_path)
    batch = replay.sample(1)
    assert (batch["obs"].shape, batch["depth"].shape) == ((1, 1, 1, 4), (1, 1, 2, 1))


@pytest.mark.parametrize("kind", ["steps", "episodes"])
def test_a_team_whose_start_was_evicted_is_no_whole_episode(kind, tmp_path):
    """What is left begins with a joiner's first step, so no agent's `t` shows the loss."""
    replay = StepReplay(7, agents=["a", "b"])
    for step in world.episode_of({"a": (0, 2), "b": (2, 5)}) + world.episode_of({"a": (0, 4)}):
        world.add_dicts(replay, step)
    for source in [*outputs_of(replay, tmp_path), replay.iter_episodes()]:
        again = StepReplay(9, agents=["a", "b"])
        if kind == "episodes":
            again = EpisodeReplayBuffer(9, replay_mode="synchronized")
        again.add_dataset(source)
        assert len(again) == 7
        assert set(again.sample_sequences(50)["loss_mask"].sum(axis=1)) == {4}


@pytest.mark.parametrize("name", released.BUFFERS)
def test_the_exports_of_release_two_import(name):
    original, path = (
        released.BUFFERS[name](),
        Path(__file__).parent / "fixtures" / f"{name}.parquet",
    )
    again = PrioritizedEpisodeReplayBuffer(9)
    if isinstance(original, StepReplay):
        again = StepReplay(9, agents=["a", 1] if name == "team" else None, alpha=1)
    again.add_dataset(path)
    if name == "batches":
        assert [row[:5] for row in transitions(again)] == [row[:5] for row in transitions(original)]
    else:
        assert rows_in(again) == rows_in(original)
