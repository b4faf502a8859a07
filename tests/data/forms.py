"""Random episodes, and every form in which a source may hold them."""

import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet as pq

KINDS = {
    "vector": lambda rng, n: rng.random((n, 3)).astype(np.float32),
    "scalar": lambda rng, n: rng.permutation(10**4)[:n],
    "float16": lambda rng, n: rng.random((n, 4)).astype(np.float16),
    "big-endian": lambda rng, n: rng.random((n, 2)).astype(">f8"),
    "image": lambda rng, n: rng.integers(256, size=(n, 3, 2, 2), dtype=np.uint8),
}
STEP = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")


def random_runs(rng, agents):
    """A flat table for each agent's run. Members of observations have dotted names."""
    kinds = rng.choice(list(KINDS), rng.integers(1, 4), replace=False)
    names = [""] if len(kinds) == 1 else [".a", ".deep.b", ".deep.c"][: len(kinds)]
    reward_type, runs = rng.choice(["f2", "f4", ">f8"]), []
    for episode in range(rng.integers(2, 5)):
        length, is_cut = rng.integers(2, 9), rng.random() < 0.5
        for place, agent in enumerate(agents or [None]):
            first = rng.integers(length) * bool(place)
            steps = rng.integers(1, length - first + 1) if place else length
            t, run = np.arange(steps), {}
            for name, kind in zip(names, kinds, strict=True):
                seen = KINDS[kind](rng, steps + 1)
                run["obs" + name], run["new_obs" + name] = seen[:-1], seen[1:]
            was_cut = is_cut and first + steps == length
            run |= {
                "actions": rng.integers(5, size=steps),
                "rewards": rng.random(steps).astype(reward_type),
                "terminateds": (t == steps - 1) & (not was_cut),
                "truncateds": (t == steps - 1) & was_cut,
                "eps_id": np.full(steps, episode),
                "t": t,
            }
            runs.append(
                run | ({"agent_id": np.full(steps, agent), "env_step": first + t} if agents else {})
            )
    return runs


def episodes_of(table):
    """A table or a frame as a sorted list of episodes, each a sorted list of plain rows."""
    names = sorted(name for name in table if name.split(".")[0] in STEP)
    episodes, steps = {}, np.asarray(table["env_step" if "env_step" in table else "t"])
    agents = list(table["agent_id"]) if "agent_id" in table else [None] * len(steps)
    cells = {name: list(table[name]) for name in [*names, "t"]}
    for row, episode in enumerate(table["eps_id"]):
        start = steps[np.asarray(table["eps_id"]) == episode].min()
        values = [(name, np.asarray(own[row]).tolist()) for name, own in cells.items()]
        episodes.setdefault(episode, []).append((int(steps[row] - start), str(agents[row]), values))
    return sorted(map(sorted, episodes.values()))


def joined(runs, *dropped):
    names = [name for name in runs[0] if name not in dropped]
    return {n: np.concatenate([run[n] for run in runs]).astype(runs[0][n].dtype) for n in names}


def nested(table):
    tree = {}
    for name, values in table.items():
        *parents, last = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = values
    return tree


def frame_of(table):
    """Arrays of several axes are lists of lists, which is all that Parquet takes from pandas."""
    return pd.DataFrame({name: values.tolist() for name, values in table.items()})


def shuffled(table, rng):
    order = rng.permutation(len(table["t"]))
    return {name: values[order] for name, values in table.items()}


def as_hdf5(table, path):
    with h5py.File(path, "w") as file:
        for name, values in table.items():
            file[name.replace(".", "/")] = (
                values.astype("S") if values.dtype.kind == "U" else values
            )
    return path


def as_npz(table, path, save=np.savez):
    with open(path, "wb") as file:
        save(file, **table, returns=np.zeros(1))
    return path


def as_parquet(frame, path, **options):
    frame.to_parquet(path, **options)
    return path


def as_files(table, path, rng):
    """Twelve files, which split the rows anywhere."""
    path.mkdir()
    frame = frame_of(table)
    bounds = np.sort([0, len(frame), *rng.integers(len(frame), size=11)])
    for n in range(12):
        frame[bounds[n] : bounds[n + 1]].to_parquet(path / f"part-{n}.parquet")
    return path


def as_structs(table, path):
    def column(values):
        if isinstance(values, dict):
            return pa.StructArray.from_arrays(list(map(column, values.values())), list(values))
        return pa.array(values.tolist())

    pq.write_table(pa.table({name: column(own) for name, own in nested(table).items()}), path)
    return path


def as_json(runs, path):
    """Each run in two of RLlib's batches."""
    with open(path := path.with_suffix(".json"), "w") as file:
        for run in runs:
            for rows in (slice(1), slice(1, None)):
                columns = {name: values[rows].tolist() for name, values in run.items()}
                print(json.dumps({"type": "SampleBatch"} | columns), file=file)
    return path


def with_last_observations(run):
    """As Minari has an episode."""
    seen = {n: np.concatenate([v, run["new_" + n][-1:]]) for n, v in run.items() if n[:3] == "obs"}
    return nested(
        {n: v for n, v in run.items() if n[:4] != "new_" and n not in ("t", "eps_id")} | seen
    )


def interleaved(runs, rng):
    """Two envs take turns at random, and have no ids of episodes."""
    lanes = [joined(runs[env::2], "eps_id", "t") for env in (0, 1)]
    envs = rng.permutation(np.repeat([0, 1], [len(lane["rewards"]) for lane in lanes]))
    places = envs.argsort(kind="stable").argsort()
    return {name: values[places] for name, values in joined(lanes).items()} | {"env_id": envs}


def with_agent_axis(runs, agents):
    """Each episode as arrays with a row for each env step."""
    episodes = []
    for number in sorted({run["eps_id"][0] for run in runs}):
        own = [run for run in runs if run["eps_id"][0] == number]
        shape = len(own[0]["t"]), len(agents)
        names = [name for name in own[0] if name.split(".")[0] in STEP]
        table = {n: np.zeros(shape + own[0][n].shape[1:], own[0][n].dtype) for n in names}
        table["alive"] = np.zeros(shape, bool)
        for run in own:
            places = run["env_step"], agents.index(run["agent_id"][0])
            for name, values in table.items():
                values[places] = run.get(name, True)
        episodes.append(table)
    return episodes


def by_agent(table, agents):
    columns = [nested({name: own[:, n] for name, own in table.items()}) for n in range(len(agents))]
    return {
        name: {a: own[name] for a, own in zip(agents, columns, strict=True)} for name in columns[0]
    }


def all_forms(runs, agents, rng, directory):
    """Yield (name, source, the keywords of `add_dataset`)."""
    table, paths = joined(runs), (directory / f"source-{n}" for n in range(99))
    frame, mixed = frame_of(table), shuffled(table, rng)
    forms = {
        "dict": nested(table),
        "dict of lists": frame.to_dict("list"),
        "shuffled dict": mixed,
        "frame": frame,
        "indexed frame": frame_of(mixed).set_index(["eps_id", "t"]),
        "frame of Arrow columns": pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
        "Arrow table": pa.table(frame),
        "Parquet": as_parquet(frame, next(paths)),
        "shuffled Parquet": as_parquet(frame_of(mixed).set_index(["eps_id", "t"]), next(paths)),
        "Parquet of structs": (structs := as_structs(table, next(paths))),
        "frame of dicts": pd.read_parquet(structs),
        "files": as_files(table, next(paths), rng),
        "partitions": as_parquet(
            frame, next(paths), partition_cols=["agent_id" if agents else "t"]
        ),
        "HDF5": as_hdf5(table, next(paths)),
        "npz": as_npz(table, next(paths)),
        "compressed npz": as_npz(mixed, next(paths), np.savez_compressed),
        "JSON": as_json(runs, next(paths)),
        "frames": (rows for _, rows in frame.groupby("eps_id")),
    }
    if agents:
        episodes = with_agent_axis(runs, agents)
        forms["agent axis"] = nested(joined(episodes))
        forms["agent axis in HDF5"] = as_hdf5(joined(episodes), next(paths))
        forms["dicts by agent"] = by_agent(joined(episodes), agents)
        forms["episodes"] = map(nested, episodes)
    else:
        forms["flags alone"] = joined(runs, "eps_id", "t")
        forms["envs"] = interleaved(runs, rng)
        forms["list of episodes"] = list(map(nested, runs))
        forms["episodes"] = map(with_last_observations, runs)
    yield from ((name, source, {}) for name, source in forms.items())
    theirs = {name: f"column {n}" for n, name in enumerate(table)}
    yield "renamed", frame.rename(columns=theirs), {"columns": nested(theirs)}
