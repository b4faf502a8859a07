"""Where the reader cannot tell, it refuses, and the `columns` that it shows settle the matter."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

from rllib_mabuffers import StepReplay

from .forms import as_hdf5, as_npz, as_parquet, frame_of
from .helpers import flat, rows_of, transitions

TABLE = flat([4, 3, 5], terminated=[0, 2])
EPISODES, T = TABLE["observations"].astype(int).T
WITHOUT_NEXT = {name: values for name, values in TABLE.items() if name != "next_observations"}


def imported(source, agents=None, **options):
    (replay := StepReplay(99, agents=agents)).add_dataset(source, **options)
    return replay


def suggestion(source, message="", **options):
    with pytest.raises(ValueError, match=message + r".*columns=\{") as refusal:
        imported(source, **options)
    return ast.literal_eval(re.search(r"columns=(\{.*\})", str(refusal.value))[1])


def renamed(table, **names):
    """A new name of None drops the column."""
    return {names.get(n, n): values for n, values in table.items() if names.get(n, n)}


@pytest.mark.parametrize(
    "names",
    [
        {"terminals": "terminal"},
        {"terminals": "is_terminal", "timeouts": "TimeLimit.truncated"},
        {"terminals": " Terminated "},
        {"terminals": "fell_over"},
        {"timeouts": "timeout"},
        {"next_observations": "next_observation"},
        {"next_observations": "obs2"},
        {"next_observations": "successor"},
        {"observations": "state", "next_observations": "next_state", "rewards": "reward"},
        {"observations": "s", "actions": "a", "rewards": "r", "next_observations": "s_prime"},
        {"observations": "observation.state", "actions": "action", "rewards": "next.reward"},
    ],
    ids=str,
)
def test_another_name_is_refused_and_the_suggestion_gives_the_right_rows(names, tmp_path):
    table = renamed(TABLE, **names)
    for source in (table, as_parquet(frame_of(table), tmp_path / "rows")):
        assert transitions(imported(source, columns=suggestion(source))) == rows_of(TABLE)


def test_shuffled_rows_keep_their_own_next_observations(tmp_path):
    order = np.random.default_rng(0).permutation(12)
    table = {
        n: own[order] for n, own in renamed(TABLE, next_observations="next_observation").items()
    }
    columns = suggestion(path := as_hdf5(table, tmp_path / "rows"), "'next_observation' could be")
    assert sorted(transitions(imported(path, columns=columns))) == rows_of(TABLE)


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_id": EPISODES},
        {"trajectory": EPISODES.astype(str)},
        {"session_id": EPISODES},
        {"is_first": T == 0},
        {"is_last": TABLE["terminals"] | TABLE["timeouts"]},
        {"timeout": TABLE["timeouts"]},
        {"cutoff": TABLE["timeouts"]},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_other_marks_of_episodes_are_refused_by_name(marks):
    table = renamed(WITHOUT_NEXT, timeouts=None) | marks
    columns = suggestion(table, f"'{next(iter(marks))}' could be")
    found = [row[:5] for row in transitions(imported(table, columns=columns))]
    assert found == [row[:5] for row in transitions(imported(WITHOUT_NEXT))]


def test_none_says_that_the_source_has_no_such_column():
    table = renamed(TABLE, terminals="terminal") | {"player": T, "t": T / 10, "extra": T}
    columns = dict.fromkeys([*suggestion(table), "t", "extra"])
    batch = imported(table, columns=columns).sample(50)
    assert not batch["terminateds"].any()
    assert {"terminal", "player", "extra"} & set(batch) == {"terminal", "player"}


@pytest.mark.parametrize("name", ["masks", "discount", "not_done"])
def test_a_column_that_is_the_opposite_of_a_flag_is_never_suggested_as_one(name):
    table = renamed(TABLE, terminals=None) | {name: 1.0 - TABLE["terminals"]}
    assert suggestion(table, f"'{name}' may tell") == {"terminateds": None}


def test_a_step_counter_matters_only_if_it_contradicts_the_order():
    table = WITHOUT_NEXT | {"eps_id": EPISODES, "frame_index": T}
    expected = transitions(imported(table))
    backwards = {
        name: values[::-1] for name, values in renamed(table, terminals=None, timeouts=None).items()
    }
    replay = imported(backwards, columns=suggestion(backwards, "'frame_index' could be"))
    assert sorted(row[:4] for row in transitions(replay)) == [r[:4] for r in expected if not r[4]]


@pytest.mark.parametrize("ids", ["env_id", "worker", "t", "env_id and eps_id"])
def test_pairs_do_not_cross_interleaved_envs(ids):
    lanes = flat([3, 3, 4, 2], terminated=[0, 3], following=False)
    order, t = np.arange(12).reshape(2, 6).T.ravel(), lanes["observations"][:, 1]
    table, envs = {name: values[order] for name, values in lanes.items()}, np.arange(12) % 2
    if ids == "t":
        with pytest.raises(ValueError, match="envs interleaved"):
            imported(table | {"t": t[order]})
        return
    table[ids.split()[0]] = envs
    table |= {"eps_id": table["observations"][:, 0] % 2} if "eps_id" in ids else {}
    found = transitions(imported(table, columns=suggestion(table) if ids == "worker" else None))
    assert sorted(found) == transitions(imported(lanes))
    assert list(dict.fromkeys(row[0][0] for row in found)) == [0, 2, 1, 3]


def test_time_limits_that_cannot_be_seen_are_refused(tmp_path):
    path = as_hdf5(renamed(flat([3, 4], [0], following=False), timeouts=None), tmp_path / "old")
    columns = suggestion(path, "last row does not terminate.*Add 'truncateds'")
    assert (columns, len(imported(path, columns=columns))) == ({"truncateds": None}, 6)


def test_lists_stack_and_dicts_nest(tmp_path):
    seen, after = TABLE["observations"], TABLE["next_observations"]
    table = renamed(TABLE, observations=None, next_observations=None)
    table |= {"x": seen[:, 0], "y": seen[:, 1:], "next_x": after[:, 0], "next_y": after[:, 1:]}
    columns = suggestion(table, columns={"observations": ["x", "y"]})
    assert columns == {"obs": ["x", "y"], "new_obs": ["next_x", "next_y"]}
    assert transitions(imported(table, columns=columns)) == rows_of(TABLE)
    path = as_hdf5(table | {"infos.qpos": seen, "infos.unused": seen}, tmp_path / "rows")
    columns = {"obs": {"at": ["x"], "joints": "infos/qpos"}, "new_obs": None, "copy": "y"}
    (first, *_) = imported(path, columns=columns).iter_episodes()
    assert (first["obs"]["at"].shape, first["obs"]["joints"].tolist()) == (
        (4, 1),
        seen[:4].tolist(),
    )
    assert {"copy", "x", "y", "infos"} & set(first) == {"copy"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"rewards": "reward"}, "no such column.*It has .'observations'"),
        ({"terminals": "terminateds"}, "maps our names to those"),
        ({"terminal": "terminals"}, "columns=.*'terminateds': 'terminals'"),
        ({"obs": "rewards", "observations": "actions"}, "each column once"),
        ({"obs": []}, "must be a column's name"),
        ({"obs": None}, "'obs' or 'observations' is missing"),
        (["obs"], "must be a dict"),
    ],
)
def test_a_fault_in_columns_is_named(columns, message):
    with pytest.raises(ValueError, match=message):
        imported(TABLE, columns=columns)


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("rewards", None, "'rewards' has missing values"),
        ("terminals", None, "'terminals' has missing values"),
        ("observations", None, "'observations' has missing values"),
        ("observations", [1.0], "'obs' has rows of unequal length"),
    ],
)
def test_a_frame_and_its_file_refuse_the_same_cells(name, cell, message, tmp_path):
    frame = pd.DataFrame(
        {n: [*v.tolist()[:-1], cell if n == name else v[-1].tolist()] for n, v in TABLE.items()}
    )
    for source in (frame, as_parquet(frame, tmp_path / "rows")):
        with pytest.raises(ValueError, match=message):
            imported(source)


def test_lists_that_came_through_csv_as_text_are_refused(tmp_path):
    frame_of(TABLE).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(ValueError, match=r"has text such as '\[0.0, [01].0\]'"):
        imported(pd.read_csv(tmp_path / "rows.csv"))


def test_an_agent_axis_needs_alive_to_tell_padding_from_steps():
    ends = np.array([[0, 0], [0, 1], [0, 0], [1, 0]], bool)
    table = dict.fromkeys(["obs", "actions", "rewards"], np.arange(8).reshape(4, 2))
    with pytest.raises(ValueError, match=r"agent 'b' ends before its episode does.*Give 'alive'"):
        imported([table | {"terminateds": ends}], ["a", "b"])
    (episode,) = imported(table | {"terminateds": ends.cumsum(0)}, ["a", "b"]).iter_episodes()
    assert episode["alive"].sum(axis=0).tolist() == [4, 2]
    (episode,) = imported(
        table | {"dones": ends[:, 0], "agents": ["b", "a"]}, ["a", "b"]
    ).iter_episodes()
    assert episode["rewards"][0].tolist() == [1, 0]
    with pytest.raises(ValueError, match="expected an axis of 3 agents"):
        imported(table | {"dones": ends[:, 0]}, ["a", "b", "c"])


def steps(obs, **columns):
    return pd.DataFrame({"obs": np.array(obs, float), "actions": 0, "rewards": 1.0, **columns})


def pairs(replay):
    return [(row[0], row[3]) for row in transitions(replay)]


def test_numbered_columns_are_suggested_as_one_vector():
    table = renamed(TABLE, observations=None, next_observations=None)
    for prefix, name in [("obs_", "observations"), ("next_obs_", "next_observations")]:
        table |= {f"{prefix}{n}": TABLE[name][:, n] for n in range(2)}
    assert transitions(imported(table, columns=suggestion(table))) == rows_of(TABLE)
    table = {name: values for name, values in table.items() if "next" not in name}
    assert suggestion(table) == {"obs": ["obs_0", "obs_1"]}


def test_torchrls_flags_under_next_are_the_steps_own():
    table = renamed(
        TABLE, observations="observation", next_observations="next.observation",
        rewards="next.reward", terminals="next.terminated", timeouts="next.truncated",
    )  # fmt: skip
    table |= dict.fromkeys(["terminated", "truncated"], np.zeros(12, bool))
    assert transitions(imported(table, columns=suggestion(table))) == rows_of(TABLE)


def test_another_steps_values_are_not_suggested_as_this_ones():
    table = renamed(TABLE, observations="prev_obs", next_observations="observations")
    assert transitions(imported(table, columns=suggestion(table))) == rows_of(TABLE)
    table = {"prev_action": T, "prev_reward": T} | renamed(TABLE, actions="a", rewards="r")
    assert suggestion(table) == {"actions": "a", "rewards": "r"}
    assert len(imported(WITHOUT_NEXT | {"final_observation": 0 * TABLE["observations"]})) == 11
    assert suggestion(renamed(TABLE, rewards=None)) == {"rewards": "<its name>"}


def test_time_limits_in_the_infos_or_in_a_group_are_not_taken_for_terminations(tmp_path):
    table = renamed(TABLE, terminals=None, timeouts=None)
    table["done"] = TABLE["terminals"] | TABLE["timeouts"]
    infos = [{"TimeLimit.truncated": True} if cut else {"lives": 1} for cut in TABLE["timeouts"]]
    frame = frame_of(table).assign(infos=infos)
    in_a_group = as_hdf5(table | {"infos.timeout": TABLE["timeouts"]}, tmp_path / "group")
    for source in (frame, as_parquet(frame, tmp_path / "rows"), in_a_group):
        assert transitions(imported(source, columns=suggestion(source))) == rows_of(TABLE)
    assert suggestion(frame, columns={"truncateds": "infos.truncated"}) == suggestion(frame)
    assert suggestion(table | {"masks": 1.0 - TABLE["terminals"]}) == {"terminateds": None}


def test_a_files_other_arrays_may_mark_its_episodes(tmp_path):
    table = renamed(WITHOUT_NEXT, timeouts=None)
    path = as_hdf5(table | {"meta.episode_id": EPISODES}, tmp_path / "group")
    assert len(imported(path, columns=suggestion(path, "may mark"))) == 11
    path = as_npz(table | {"episode_ends": np.array([4, 7, 12])}, tmp_path / "ends")
    with pytest.raises(ValueError, match=r"'episode_ends' may mark.*a dict for each episode"):
        imported(path)


def test_padding_is_not_stored_as_steps():
    episode = {"obs": [1, 2, 0, 0], "actions": [0] * 4, "rewards": [0] * 4, "filled": [1, 1, 0, 0]}
    assert len(imported([episode], columns=suggestion([episode], "padding"))) == 3


@pytest.mark.parametrize("name", ["episode_{}.parquet", "seed={}/rows.parquet", "part-{}.parquet"])
def test_only_files_that_are_parts_of_one_table_go_on_with_each_other(name, tmp_path):
    frames = steps([0, 1], done=False), steps([10, 11], done=[False, True])
    for n, frame in enumerate(frames):
        (tmp_path / name.format(n)).parent.mkdir(exist_ok=True)
        frame.to_parquet(tmp_path / name.format(n))
    if name.startswith("part"):
        assert pairs(imported(tmp_path)) == [(0, 1), (1, 10), (10, 11), (11, 11)]
        return
    with pytest.raises(ValueError, match="a file ends within an episode"):
        imported(tmp_path, columns={"env_id": None})
    assert pairs(imported(frames)) == [(0, 1), (10, 11), (11, 11)]


def test_a_stride_in_t_is_not_taken_for_missing_steps():
    frame, expected = steps(range(3), t=[0, 4, 8], truncated=[0, 0, 1]), [(0, 1), (1, 2)]
    with pytest.raises(ValueError, match="put 'env_step': 't' in columns"):
        imported(frame)
    assert pairs(imported(frame, columns={"env_step": "t"})) == expected
    assert pairs(imported(frame.rename(columns={"t": "step"}))) == expected
    assert len(imported(frame[2:])) == 0


def test_dones_end_an_episode_beside_both_flags():
    frame = steps(range(4), terminated=[0, 0, 0, 1], truncated=0, done=[0, 1, 0, 1])
    assert pairs(imported(frame)) == [(0, 1), (2, 3), (3, 3)]


def test_an_index_that_pandas_keeps_in_the_metadata_is_a_column(tmp_path):
    frame = steps(range(3), done=[0, 0, 1], eps_id=0).rename_axis("t")[::-1]
    assert pairs(imported(as_parquet(frame, tmp_path / "rows"))) == [(0, 1), (1, 2), (2, 2)]


def test_a_partitions_values_have_one_type(tmp_path):
    frame = steps(
        range(4), eps_id=["3fa2"] * 2 + ["4711"] * 2, t=[0, 1] * 2, done=[False, True] * 2
    )
    frame.assign(lr=0.5).to_parquet(tmp_path, partition_cols=["eps_id", "done", "lr"])
    replay = imported(tmp_path)
    assert (pairs(replay), set(replay.sample(9)["lr"])) == ([(0, 1), (1, 1), (2, 3), (3, 3)], {0.5})


def test_an_episodes_single_end_flag_is_its_last_steps():
    episode = {"obs": np.arange(3), "actions": [0, 0], "rewards": [1, 1], "terminal": True}
    replay = imported([episode], columns=suggestion([episode]))
    assert [row[3:5] for row in transitions(replay)] == [(1, False), (2, True)]


@pytest.mark.parametrize("text", ["array([0., 0.])", "{'x': [0.5]}", "0.0 0.0", "0.5"])
def test_text_that_spells_numbers_is_no_observation(text):
    with pytest.raises(ValueError, match="parse it into numbers"):
        imported(steps([0, 1], done=[0, 1]).assign(obs=[text, "?"]))


def test_a_flag_whose_name_says_nothing_may_be_a_time_limit():
    table = renamed(TABLE, terminals=None, timeouts="time_up")
    with pytest.raises(ValueError, match="or use 'truncateds' if it marks time limits"):
        imported(table)
    steps = imported(table, columns={"truncateds": "time_up"}).to_pandas()
    assert steps["truncateds"].tolist() == TABLE["timeouts"].tolist()
