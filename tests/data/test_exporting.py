import fractions

import numpy as np
import pandas as pd
import pytest
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_mabuffers import (
    EpisodeReplayBuffer,
    GameReplay,
    MultiAgentPrioritizedReplayBuffer,
    PrioritizedEpisodeReplayBuffer,
    StepReplay,
)
from rllib_mabuffers.cli import main
from rllib_mabuffers.datasets import dataset
from rllib_mabuffers.datasets.request import Request

from ..helpers import assert_same
from ..joint import world
from .helpers import flat, rows_of, sample_of, transitions, update


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 1000)


def comparable(buffer, *dropped):
    """The rows by episode, step and agent, without the ids that depend on the order of arrival."""
    frame = buffer.to_pandas()
    frame["eps_id"] = frame["eps_id"].rank(method="dense")
    frame["env_step"] = frame.groupby("eps_id")["env_step"].rank(method="dense")
    rows = frame.drop(columns=["batch_indexes", *dropped]).to_dict("records")
    return sorted(repr(sorted(row.items())) for row in rows)


def team_buffer(seed, state_in, capacity, **options):
    """Three envs' chunks in turn, of teams that shrink and grow. Returns the steps too."""
    rng, log = np.random.default_rng(seed), []
    buffer = PrioritizedEpisodeReplayBuffer(capacity, seed=0, **options)

    def chunks():
        while True:
            yield from world.chunks_of(
                world.random_episode(rng, True), lambda: rng.random() < 0.5, state_in
            )

    envs = [chunks() for _ in range(3)]
    for env in rng.integers(3, size=40):
        chunk, steps = next(envs[env])
        buffer.add(chunk, weight=rng.integers(1, 9))
        log += steps
    return buffer, log


@pytest.mark.parametrize("state_key", [None, "state"])
@pytest.mark.parametrize("mode", ["independent", "synchronized"])
@pytest.mark.parametrize(("seed", "state_in"), enumerate(["obs", "infos", "obs"]))
def test_a_team_goes_out_and_comes_back(seed, state_in, mode, state_key, tmp_path):
    options = {"replay_mode": mode, "state_key": state_key}
    buffer, log = team_buffer(seed, state_in, 50, **options)
    frame, name = buffer.to_pandas(), "obs.obs" if state_in == "obs" else "obs"
    found = zip(frame["agent_id"], frame[name], frame["rewards"], frame["terminateds"], strict=True)
    expected = [
        (a, row[0], float(row[2]), bool(row[4]))
        for step in log[-50:]
        for a, row in step.rows.items()
    ]
    assert sorted(str((a, o, float(r), t)) for a, o, r, t in found) == sorted(map(str, expected))
    assert frame["eps_id"].is_monotonic_increasing
    buffer.export(tmp_path / "team.parquet")
    from_file, from_episodes = (PrioritizedEpisodeReplayBuffer(50, **options) for _ in range(2))
    from_file.add_dataset(tmp_path / "team.parquet")
    assert comparable(from_file) == comparable(buffer)
    from_episodes.add(list(buffer.iter_episodes()))
    assert comparable(from_episodes, "priority") == comparable(buffer, "priority")
    assert len(buffer.episodes) == buffer.get_num_episodes() == frame["eps_id"].nunique()
    assert list(pd.read_parquet(tmp_path / "team.parquet")) == list(frame)


def test_a_team_with_a_state_moves_between_step_replay_and_an_episode_buffer(tmp_path):
    rng, replay = np.random.default_rng(0), StepReplay(60, agents=world.AGENTS, alpha=1)
    log = [step for _ in range(8) for step in world.random_episode(rng, False)]
    for n, step in enumerate(log):
        step.id = n
        world.add_dicts(replay, step)
    replay.export(tmp_path / "team")
    again = StepReplay(60, agents=world.AGENTS, alpha=1)
    episodes = EpisodeReplayBuffer(60, replay_mode="synchronized", state_key="state")
    for buffer in (again, episodes):
        buffer.add_dataset(tmp_path / "team")
        world.assert_all_samples(buffer, log, 0, rng)
    assert_same(list(again.iter_episodes()), list(replay.iter_episodes()))
    with pytest.raises(ValueError, match="this buffer has agents=None"):
        StepReplay(60).add_dataset(tmp_path / "team")


def test_unlike_agents_keep_their_shapes_and_dtypes(tmp_path):
    replay, again = (StepReplay(9, agents=["007", "=1+1"]) for _ in range(2))
    for t in range(3):
        obs, new_obs = (
            {"007": np.full((2, 3), n, np.uint8), "=1+1": (np.float16([n]), {"a.b": n, 1: True})}
            for n in (t, t + 1)
        )
        actions, rewards = {"007": t, "=1+1": np.float32([t, 0.5])}, dict.fromkeys(obs, 1.0)
        replay.add(obs, actions, rewards, new_obs, False, t == 2, note=dict.fromkeys(obs, "00é"))
    replay.export(tmp_path / "unlike")
    again.add_dataset(tmp_path / "unlike")
    teams = {"one": ["007"], "other": ["=1+1"]}
    assert_same(*(list(own.iter_episodes(agents=teams)) for own in (again, replay)))
    frame = pd.read_parquet(tmp_path / "unlike")
    assert (list(frame["agent_id"]), set(frame["note"])) == (["007", "=1+1"] * 3, {"00é"})


def test_a_frame_has_the_ids_that_updates_take_and_may_be_edited(new, tmp_path):
    buffer, table = new(99), flat([3, 4, 2], terminated=[1])
    buffer.add_dataset(table)
    frame = buffer.to_pandas()
    update(buffer, frame["batch_indexes"].to_numpy(), frame["rewards"].to_numpy())
    frame = buffer.to_pandas()
    assert list(frame["priority"]) == pytest.approx(table["rewards"], abs=1e-5)
    assert list(frame["t"]) == [0, 1, 2, 0, 1, 2, 3, 0, 1]
    kept = (frame["eps_id"] != 1) | (frame["t"] != 1)
    frame[kept].sample(frac=1, random_state=0).drop(
        columns=["infos", "new_infos"], errors="ignore"
    ).to_parquet(tmp_path / "edited")
    edited = new(99)
    edited.add_dataset(tmp_path / "edited")
    assert sorted(transitions(edited)) == [row for n, row in enumerate(rows_of(table)) if n != 4]
    batch = sample_of(edited, 99, n_step=3)
    assert (batch["new_obs"] - batch["obs"] == np.outer(batch["n_step"], [0, 1])).all()


def test_iterating_skips_what_is_evicted_meanwhile(new):
    buffer = new(6)
    buffer.add_dataset(flat([2, 2, 2]))
    episodes = buffer.iter_episodes()
    next(episodes)
    buffer.add_dataset(flat([5]))
    (rest,) = episodes
    assert list(rest["rewards"] if isinstance(rest, dict) else rest.get_rewards()) == [21]


def test_a_batch_buffers_rows_go_out_and_into_an_episode_buffer(tmp_path):
    table, buffer = flat([3, 2]), MultiAgentPrioritizedReplayBuffer(9)
    names = ["obs", "actions", "rewards", "terminateds", "truncateds", "new_obs"]
    batch = SampleBatch(dict(zip(names, table.values(), strict=True)))
    buffer.add(MultiAgentBatch({"a": batch, "b": batch[:3]}, 5), weight={"a": 2, "b": 3})
    frame = buffer.to_pandas()
    assert transitions(buffer) == rows_of(table) + rows_of(table)[:3]
    assert (
        list(zip(frame["module_id"], frame["priority"], strict=True))
        == [("a", 2)] * 5 + [("b", 3)] * 3
    )
    assert frame["eps_id"].isna().all()
    buffer.export(tmp_path / "batches")
    episodes = EpisodeReplayBuffer(9)
    episodes.add_dataset(tmp_path / "batches")
    assert transitions(episodes) == transitions(buffer)
    assert [own.module_id for own in episodes.episodes] == ["a", "a", "b"]


def test_infos_are_json_and_pickles_need_permission(tmp_path):
    buffer, infos = EpisodeReplayBuffer(9), [{"said": "é"}, {"part": fractions.Fraction(1, 3)}]
    buffer.add(
        SingleAgentEpisode(
            observations=[0, 1], actions=[0], rewards=[1], infos=infos, len_lookback_buffer=0
        )
    )
    with pytest.raises(ValueError, match="column 'new_infos' holds Python objects"):
        buffer.export(tmp_path / "file")
    assert not list(tmp_path.iterdir())
    buffer.export(tmp_path / "file", allow_pickle=True)
    assert pd.read_parquet(tmp_path / "file")["infos"][0] == '{"said": "é"}'
    again = EpisodeReplayBuffer(9)
    with pytest.raises(ValueError, match="allow_pickle"):
        again.add_dataset(tmp_path / "file")
    again.add_dataset(tmp_path / "file", allow_pickle=True)
    assert again.episodes[0].get_infos() == infos


def test_an_empty_buffer_gives_no_rows(new, tmp_path):
    for buffer in (new(9), MultiAgentPrioritizedReplayBuffer(9)):
        buffer.export(tmp_path / "empty")
        assert len(buffer.to_pandas()) == len(pd.read_parquet(tmp_path / "empty")) == 0
    assert list(new(9).iter_episodes()) == []


def test_the_command_exports_a_snapshot_and_never_overwrites_it(new, tmp_path, capsys):
    buffer, snapshot, target = new(9), str(tmp_path / "buffer"), str(tmp_path / "rows")
    buffer.add_dataset(flat([3]))
    buffer.save(snapshot)
    assert (main(["export", snapshot, snapshot]), main(["export", snapshot, target])) == (1, 0)
    assert list(pd.read_parquet(target)["rewards"]) == [0, 1, 2]
    GameReplay(9, 1, 1, 0.9).save(snapshot)
    assert main(["export", snapshot, target]) == 1
    assert "the saved GameReplay cannot be exported" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["rows.csv", "rows.H5", "buffer.zip"])
def test_an_export_is_not_written_under_another_formats_name(new, tmp_path, name):
    buffer = new(9)
    buffer.add_dataset(flat([3]))
    with pytest.raises(ValueError, match=r"name it \.parquet"):
        buffer.export(tmp_path / name)
    assert not (tmp_path / name).exists()


def through_pandas(buffer, directory, edit=lambda frame: frame):
    buffer.export(directory / "exported")
    edit(pd.read_parquet(directory / "exported")).to_parquet(directory / "edited")
    return directory / "edited"


@pytest.mark.parametrize(
    "edit",
    [
        lambda frame: frame[frame["rewards"] >= 0].iloc[::-1],
        lambda frame: frame.sort_values("t").drop(columns="batch_indexes"),
        lambda frame: frame.astype({"agent_id": "category", "actions": "Int64"}),
    ],
)
def test_edits_in_pandas_that_change_no_step_change_nothing(edit, tmp_path):
    buffer, again = team_buffer(0, "infos", 50)[0], PrioritizedEpisodeReplayBuffer(50)
    again.add_dataset(through_pandas(buffer, tmp_path, edit))
    assert comparable(again, "eps_id") == comparable(buffer, "eps_id")


def test_joined_exports_files_by_agent_and_frames_keep_their_episodes(tmp_path):
    replay = StepReplay(99, agents=["a", "b"])
    for step in world.episode_of({"a": (0, 3), "b": (1, 2)}) + world.episode_of(
        {"a": (0, 2), "b": (0, 2)}
    ):
        world.add_dicts(replay, step)
    frame = replay.to_pandas()
    (tmp_path / "agents").mkdir()
    for agent, rows in frame.drop(columns="t").groupby("agent_id"):
        rows.to_parquet(tmp_path / "agents" / f"{agent}.parquet")
    twice = through_pandas(replay, tmp_path, lambda frame: pd.concat([frame, frame]))
    for source, copies in [(twice, 2), (tmp_path / "agents", 1), (frame, 1)]:
        again = StepReplay(99, agents=["a", "b"])
        again.add_dataset(source)
        found, expected = (
            [own | {"batch_indexes": 0} for own in each.iter_episodes()] for each in (again, replay)
        )
        assert_same(found, expected * copies)


@pytest.mark.parametrize("agents", [None, ["a"]])
def test_an_episode_that_was_running_or_has_lost_a_step_is_never_whole(agents, tmp_path):
    replay, again = (StepReplay(99, agents=agents) for _ in range(2))
    for t in [0, 1, 2, 10, 11, 12, 20, 21]:
        values = [t, 0, 0.0, t + 1, t % 10 == 2, False]
        states = {"state": -t, "new_state": -t - 1} if agents else {}
        replay.add(*([own] if agents else own for own in values), **states)
    again.add_dataset(through_pandas(replay, tmp_path, lambda frame: frame[frame["obs"] != 11]))
    again.set_state(again.get_state())
    assert set(again.sample_sequences(50)["batch_indexes"]) == {0}
    batch = again.sample(99)
    assert agents is None or (batch["new_state"] == batch["state"] - 1).all()


def test_an_edit_that_needs_another_dtype_is_kept(tmp_path):
    replay, again = StepReplay(9), StepReplay(9)
    replay.add_dataset(flat([2]))
    again.add_dataset(through_pandas(replay, tmp_path, lambda frame: frame.assign(actions=0.5)))
    assert set(again.sample(9)["actions"]) == {0.5}
    with pytest.raises(ValueError, match="named 't', which is reserved"):
        replay.add(0, 0, 0, 1, False, False, t=7)


@pytest.mark.parametrize(("action", "is_scaled"), [(-1.0, True), (1.5, False)])
def test_an_export_says_that_its_actions_are_rllibs_only_if_they_can_be(
    action, is_scaled, tmp_path
):
    buffer = EpisodeReplayBuffer(9)
    buffer.add_dataset(flat([2]) | {"actions": [0, action]})
    for source in (through_pandas(buffer, tmp_path), buffer.to_pandas()):
        with Request.of(source).reader(None, None) as reader:
            assert reader.actions == ("recorded" if is_scaled else "env")
