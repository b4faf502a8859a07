import io
import pickle
import sys
import time

import gymnasium as gym
import h5py
import minari
import msgpack
import msgpack_numpy
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from minari.data_collector import EpisodeBuffer
from pyarrow import parquet as pq
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.offline.json_writer import JsonWriter
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_mabuffers import EpisodeReplayBuffer, StepReplay, load
from rllib_mabuffers.datasets import dataset, progress

from ..programs import run_python
from .forms import frame_of
from .helpers import flat, rows_of, sample_of, transitions


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 200)


def as_hdf5(table, directory):
    with h5py.File(directory / "data.h5", "w") as file:
        file["metadata/algorithm"] = "SAC"
        for name, values in table.items():
            file[name] = values
    return directory / "data.h5"


def as_parquet(table, directory):
    pd.DataFrame({name: list(values) for name, values in table.items()}).to_parquet(directory / "d")
    return directory / "d"


sources = pytest.mark.parametrize("form", [lambda table, _: table, as_hdf5, as_parquet])


@sources
def test_flat_rows_come_back_and_returns_stay_within_episodes(new, form, tmp_path):
    table, buffer = flat([3, 1, 20, 2, 9], terminated=[1, 3]), new(99)
    buffer.add_dataset(form(table | {"rewards": table["rewards"][:, None]}, tmp_path))
    assert transitions(buffer) == rows_of(table)
    assert len(list(buffer.iter_episodes())) == 5
    batch = sample_of(buffer, 200, n_step=4)
    assert (batch["new_obs"] - batch["obs"] == np.outer(batch["n_step"], [0, 1])).all()
    assert batch["n_step"].max() == 4


@sources
def test_without_next_observations_no_step_is_paired_with_another_episode(new, form, tmp_path):
    buffer = new(99)
    buffer.add_dataset(form(flat([2, 1, 3, 1], terminated=[0, 1], following=False), tmp_path))
    assert transitions(buffer) == [
        ([0, 0], 0, 0, [0, 1], False, False),
        ([0, 1], 1, 1, [0, 1], True, False),
        ([1, 0], 0, 10, [1, 0], True, False),
        ([2, 0], 0, 20, [2, 1], False, False),
        ([2, 1], 1, 21, [2, 2], False, True),
    ]


def test_marks_of_episode_ends_alone_decide(tmp_path):
    table, buffer = flat([4, 3, 3], terminated=[0, 2], following=False), StepReplay(99)
    table["episode_terminals"] = (table["terminals"] | table.pop("timeouts")).astype(np.float32)
    table["terminals"][[2, 8]] = True
    buffer.add_dataset(as_hdf5(table, tmp_path))
    episodes = list(buffer.iter_episodes())
    assert [own["terminateds"].tolist() for own in episodes] == [[0, 0, 0, 1], [0, 0], [0, 0, 1]]
    assert episodes[1]["truncateds"].tolist() == [0, 1]


def test_shuffled_transitions_and_a_missing_time_limit_are_cut_by_their_observations():
    table = flat([5, 5], terminated=[1])
    del table["timeouts"]
    order, whole, shuffled = (
        np.random.default_rng(0).permutation(10),
        StepReplay(99),
        StepReplay(99),
    )
    whole.add_dataset(table)
    shuffled.add_dataset({name: values[order] for name, values in table.items()})
    assert [len(own["obs"]) for own in whole.iter_episodes()] == [5, 5]
    assert sorted(transitions(shuffled)) == transitions(whole)


def test_a_running_episode_goes_on_past_a_data_set_that_evicts_older_ones(tmp_path):
    replay = StepReplay(12, seed=0)
    for t in range(9):
        replay.add(np.float32([7, t]), 0, 0.0, np.float32([7, t + 1]), False, False)
        if t in (3, 6):
            replay.add_dataset(flat([2, 1]))
            replay.save(tmp_path / "buffer")
            replay = load(tmp_path / "buffer")
    first, *others = replay.iter_episodes()
    assert (first["obs"][:, 1].tolist(), len(others)) == ([3, 4, 5, 6, 7, 8], 4)


def test_more_than_the_capacity_warns_and_the_last_steps_stay(new, tmp_path):
    buffer, table = new(7), flat([9, 9, 4])
    with pytest.warns(UserWarning, match="has 22 env steps, so only its last 7"):
        buffer.add_dataset(as_hdf5(table, tmp_path))
    assert transitions(buffer) == rows_of(table)[-7:]


@pytest.mark.parametrize("form", [lambda table, _: table, as_hdf5])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": None}, "'actions' is missing"),
        ({"observations": None}, "'obs' or 'observations' is missing"),
        ({"rewards": np.zeros(39)}, r"equal lengths.*'rewards': \[39\]"),
        ({"rewards": np.zeros((40, 2))}, "one number a row"),
        ({"terminals": np.r_[np.zeros(39), 2]}, "true or false"),
        ({"next_observations": np.zeros((40, 3))}, "new_obs has rows of shape"),
        ({"obs": np.zeros(40)}, "mean the same"),
        ({"rewards": np.r_[np.zeros(39), np.nan]}, "'rewards' has missing values"),
        ({"eps_id": np.r_[np.zeros(39), np.nan]}, "'eps_id' has missing values"),
        (dict.fromkeys(["terminals", "timeouts", "next_observations"]), "where episodes end"),
        (dict.fromkeys(["observations", "next_observations"], np.zeros(40)), "expected .2."),
    ],
)
def test_a_fault_is_named_and_nothing_is_added(new, form, change, message, tmp_path):
    buffer = new(99)
    buffer.add_dataset(flat([2]))
    before = buffer.get_state()
    table = {name: own for name, own in (flat([10] * 4) | change).items() if own is not None}
    with pytest.raises(ValueError, match=message):
        buffer.add_dataset(form(table, tmp_path))
    assert buffer.get_state() == before


def test_what_is_no_data_set_is_refused(tmp_path, monkeypatch):
    replay, path = StepReplay(9), as_hdf5(flat([2]), tmp_path)
    (tmp_path / "notes.csv").write_text("a,b")
    (tmp_path / "cut.h5").write_bytes(path.read_bytes()[:900])
    for source, message in [
        (tmp_path / "notes.csv", "pandas.read_csv"),
        (tmp_path, "layout is unknown"),
        (tmp_path / "cut.h5", "damaged"),
        ([1], "episode 0: expected a dict of its steps, got int"),
        (1, "got int"),
        ([{"obs": 0, "actions": 0, "rewards": 1}], "pandas.DataFrame"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.add_dataset(source)
    with pytest.raises(FileNotFoundError):
        replay.add_dataset(tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ValueError, match="install the 'data' extra"):
        replay.add_dataset(path)


def as_minari(directory, monkeypatch, observations, **options):
    """Three episodes of 4 steps, with so many `observations` each."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(directory))
    space = gym.spaces.Dict(
        at=gym.spaces.Box(0, 9, (2,)), pair=gym.spaces.Tuple([gym.spaces.Discrete(9)] * 2)
    )
    episodes = [
        EpisodeBuffer(
            observations={
                "at": [np.float32([n, t]) for t in range(count)],
                "pair": (list(range(count)), [n] * count),
            },
            actions=[0, 1, 0, 1],
            rewards=[1.0] * 4,
            terminations=[False] * 3 + [n == 0],
            truncations=[False] * 3 + [n > 0],
        )
        for n, count in enumerate(observations)
    ]
    minari.create_dataset_from_buffers(
        "walk-v0", episodes, observation_space=space, action_space=gym.spaces.Discrete(2), **options
    )
    return directory / "walk-v0"


@pytest.mark.filterwarnings("ignore:::minari")
@pytest.mark.parametrize(("layout", "last"), [("hdf5", 4), ("arrow", 5), ("parquet", 5)])
def test_minari_in_each_layout(layout, last, tmp_path, monkeypatch):
    replay = StepReplay(99)
    replay.add_dataset(as_minari(tmp_path, monkeypatch, [5, 5, last], data_format=layout))
    episodes = list(replay.iter_episodes())
    assert [len(own["rewards"]) for own in episodes] == [4, 4, last - 1]
    for n, own in enumerate(episodes):
        assert own["new_obs"]["at"].tolist() == [[n, t + 1] for t in own["obs"]["pair"][0]]
        assert (own["terminateds"][-1], own["truncateds"][-1]) == (n == 0, n > 0)


@pytest.mark.filterwarnings("ignore:::minari")
def test_a_fault_in_a_later_minari_episode_adds_nothing(tmp_path, monkeypatch):
    replay = StepReplay(99)
    with pytest.raises(ValueError, match="equal lengths"):
        replay.add_dataset(as_minari(tmp_path, monkeypatch, [5, 5, 2]))
    assert len(replay) == 0


@pytest.mark.slow
@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize("episodes", [True, False], ids=["episodes", "rows"])
def test_rllibs_recorder_repeats_steps_and_each_is_added_once(episodes, tmp_path):
    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    config.offline_data(output=f"local://{tmp_path}", output_write_episodes=episodes)
    runner, expected = OfflineSingleAgentEnvRunner(config=config), EpisodeReplayBuffer(99)
    for _ in range(2):
        expected.add(runner.sample(num_timesteps=25))
    buffer = EpisodeReplayBuffer(99)
    if not episodes:
        with pytest.raises(ValueError, match="allow_pickle=True"):
            buffer.add_dataset(tmp_path)
    buffer.add_dataset(tmp_path, allow_pickle=not episodes)
    assert transitions(buffer) == transitions(expected)
    assert (len(buffer), buffer.get_num_episodes()) == (50, expected.get_num_episodes())


def test_nothing_is_unpickled_without_permission(tmp_path):
    marker = tmp_path / "ran"

    class Touches:
        def __reduce__(self):
            return open, (str(marker), "w")

    packed = msgpack.packb({"infos": np.array([Touches()])}, default=msgpack_numpy.encode)
    pq.write_table(pa.table({"item": [packed]}), tmp_path / "episodes")
    about = {
        b"ARROW:extension:name": b"ray.data.arrow_tensor_v2",
        b"ARROW:extension:metadata": pickle.dumps(Touches()),
    }
    schema = pa.schema([pa.field("obs", pa.large_list(pa.float32()), metadata=about)])
    pq.write_table(pa.table([[[1.0]]], schema=schema), tmp_path / "rows")
    for name in ("episodes", "rows"):
        with pytest.raises(ValueError, match="allow_pickle=True"):
            StepReplay(9).add_dataset(tmp_path / name)
    assert not marker.exists()


@pytest.mark.parametrize("following", [True, False])
@pytest.mark.parametrize("steps", [True, False])
def test_an_id_that_is_used_again_is_another_episode(following, steps):
    table, buffer = flat([2, 3, 2], terminated=[0, 1, 2], following=following), StepReplay(99)
    episodes, t = table["observations"].T
    buffer.add_dataset(table | {"eps_id": episodes % 2} | ({"t": t} if steps else {}))
    assert sorted(len(own["obs"]) for own in buffer.iter_episodes()) == [2, 2, 3]
    assert all(obs[0] == new_obs[0] for obs, _, _, new_obs, *_ in transitions(buffer))


def test_rows_that_lie_apart_need_something_that_shows_their_order(tmp_path):
    table, order = flat([3, 3], following=False), [0, 3, 1, 4, 2, 5]
    table = {name: own[order] for name, own in table.items()} | {"eps_id": np.arange(6) % 2}
    replay = StepReplay(9)
    with pytest.raises(ValueError, match="give 't' or 'new_obs'"):
        replay.add_dataset(table)
    replay.add_dataset(as_hdf5(table | {"t": np.arange(6) // 2}, tmp_path))
    assert [own["rewards"].tolist() for own in replay.iter_episodes()] == [[0, 1], [10, 11]]


@pytest.mark.parametrize("kept", ["terminated", "truncated"])
def test_dones_are_the_two_flags_joined(kept):
    table, replay = flat([2, 2], terminated=[0]), StepReplay(9)
    expected, flags = (
        rows_of(table),
        {"terminated": table.pop("terminals"), "truncated": table.pop("timeouts")},
    )
    replay.add_dataset(
        table | {"dones": flags["terminated"] | flags["truncated"], kept: flags[kept]}
    )
    assert transitions(replay) == expected


def test_partitions_keep_their_column_and_an_episode_may_span_files(tmp_path):
    table, buffer = flat([5, 4], following=False), EpisodeReplayBuffer(99)
    frame = frame_of(table).assign(module_id=["007"] * 5 + ["a b/c"] * 4)
    frame.to_parquet(tmp_path, partition_cols=["module_id"], max_rows_per_file=2, row_group_size=2)
    (tmp_path / "._part.parquet").write_text("What macOS leaves behind.")
    buffer.add_dataset(tmp_path)
    assert [(own.module_id, len(own)) for own in buffer.episodes] == [("007", 4), ("a b/c", 3)]


@pytest.mark.filterwarnings("ignore:::minari")
def test_a_long_episode_in_minaris_arrow_layout_is_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 8 << 20)
    episodes = [
        EpisodeBuffer(
            observations=np.arange(steps + 1),
            actions=np.zeros(steps, int),
            rewards=np.ones(steps),
            terminations=np.arange(steps) == steps - 1,
            truncations=np.zeros(steps, bool),
        )
        for steps in (33_000, 500)
    ]
    spaces = dict.fromkeys(["observation_space", "action_space"], gym.spaces.Discrete(10**5))
    made = minari.create_dataset_from_buffers("long-v0", episodes, data_format="arrow", **spaces)
    part = minari.MinariDataset(made.storage, np.array([1]))
    for source, lengths in [(tmp_path / "long-v0", [33_000, 500]), (part, [500])]:
        (replay := StepReplay(10**5)).add_dataset(source)
        found = [own["new_obs"].tolist() for own in replay.iter_episodes()]
        assert found == [list(range(1, steps + 1)) for steps in lengths]


def test_float16_rewards_in_an_hdf5_file_with_a_user_block(new, tmp_path):
    table, buffer = flat([3]), new(9)
    with h5py.File(tmp_path / "data.mat", "w", userblock_size=512) as file:
        file.update(table | {"rewards": table["rewards"].astype(np.float16)})
    buffer.add_dataset(tmp_path / "data.mat")
    assert set(sample_of(buffer, 50, n_step=2, gamma=1)["rewards"]) == {1, 2, 3}


@pytest.mark.parametrize("name", ["ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"])
def test_rays_tensors_with_a_plain_shape_need_no_permission(name, tmp_path):
    """Once with Ray's types registered, and once in a process without Ray."""
    import ray.data.extensions  # noqa: F401

    table = pa.table(frame_of(flat([3])))
    about = {"ARROW:extension:name": name, "ARROW:extension:metadata": "[2, 1]"}
    kind = (pa.large_list if name.endswith("v2") else pa.list_)(pa.float32())
    fields = [
        pa.field(f.name, kind, metadata=about) if "obs" in f.name else f for f in table.schema
    ]
    pq.write_table(table.cast(pa.schema(fields)), tmp_path / "rows")
    program = (
        "from rllib_mabuffers import StepReplay; replay = StepReplay(9)\n"
        f"replay.add_dataset({str(tmp_path / 'rows')!r})\n"
        "assert next(replay.iter_episodes())['new_obs'].tolist() == [[[0], [n]] for n in (1, 2, 3)]"
    )
    exec(program)
    if name.endswith("v2"):
        run_python(["-c", program], tmp_path)


def test_stable_baselines_npz_marks_where_episodes_start(tmp_path):
    table = flat([3, 4], following=False)
    columns = {name: table[name] for name in ("observations", "actions", "rewards")}
    starts = table["observations"][:, 1] == 0
    np.savez(tmp_path / "expert", **columns, episode_starts=starts, episode_returns=np.zeros(2))
    for source in (tmp_path / "expert.npz", np.load(tmp_path / "expert.npz")):
        (replay := StepReplay(9)).add_dataset(source)
        assert [own["truncateds"].tolist() for own in replay.iter_episodes()] == [[0, 1], [0, 0, 1]]
    np.savez(tmp_path / "expert", **columns, episode_starts=starts, infos=np.array([{}] * 7))
    with pytest.raises(ValueError, match="allow_pickle=True"):
        replay.add_dataset(tmp_path / "expert.npz")
    EpisodeReplayBuffer(9).add_dataset(tmp_path / "expert.npz", allow_pickle=True)


@pytest.mark.parametrize("compressed", [[], ["obs", "new_obs"]])
def test_what_rllibs_json_writer_wrote(compressed, tmp_path):
    table = flat([3, 2], terminated=[0])
    names = ["obs", "actions", "rewards", "terminateds", "truncateds", "new_obs"]
    episodes, t = table["observations"].astype(int).T
    columns = dict(zip(names, table.values(), strict=True)) | {"eps_id": episodes, "t": t}
    left, right = (
        SampleBatch(columns | {"agent_index": [n] * 5, "infos": [{"n": n}] * 5}) for n in (0, 1)
    )
    alone = SampleBatch(columns | {"agent_id": ["agent0"] * 5})
    for name, batches in [
        ("one", [alone[:2], alone[2:]]),
        ("team", [MultiAgentBatch({"left": left, "right": right}, 5)]),
    ]:
        writer = JsonWriter(str(tmp_path / name), compress_columns=compressed)
        for batch in batches:
            writer.write(batch)
    one, team = StepReplay(9), EpisodeReplayBuffer(9, replay_mode="synchronized")
    if compressed:
        with pytest.raises(ValueError, match=r"compressed column 'obs'.*allow_pickle=True"):
            one.add_dataset(tmp_path / "one")
    one.add_dataset(tmp_path / "one", allow_pickle=bool(compressed))
    team.add_dataset(tmp_path / "team", allow_pickle=bool(compressed))
    assert transitions(one) == rows_of(table)
    assert transitions(team) == [row for row in rows_of(table) for _ in "lr"]
    assert list(team.to_pandas()["module_id"]) == ["left", "right"] * 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ('{"obs": 1}\n', "line 1 .* pandas.read_json"),
        ('\n{"type": "Samp', "line 2 .* no whole batch"),
    ],
)
def test_other_json_is_refused_by_its_line(text, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        StepReplay(9).add_dataset(tmp_path / "rows.jsonl")


def test_a_long_import_shows_progress_only_on_a_terminal(monkeypatch):
    def slowly():
        yield flat([3])
        time.sleep(0.15)
        yield flat([3])

    monkeypatch.setattr(progress, "DELAY", 0.01)
    for is_terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda is_terminal=is_terminal: is_terminal
        StepReplay(9).add_dataset(slowly())
        assert ("rows" in screen.getvalue()) == is_terminal


def test_infos_whose_keys_differ_read_alike_from_a_frame_and_its_file(tmp_path):
    infos = [{}, {"lives": 2}, {"lives": 1, "said": "é"}]
    (frame := frame_of(flat([3])).assign(infos=infos)).to_parquet(tmp_path / "rows")
    for source in (frame, tmp_path / "rows"):
        (buffer := EpisodeReplayBuffer(9)).add_dataset(source)
        assert buffer.episodes[0].get_infos() == [*infos, {}]
