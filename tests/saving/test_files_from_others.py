"""A snapshot chooses no path and no code."""

import inspect
import pickle
import warnings

import numpy as np
import pytest

import rllib_mabuffers
from rllib_mabuffers import PathReplayBuffer, StepReplay, load
from rllib_mabuffers.cli import main
from rllib_mabuffers.core import Buffer
from rllib_mabuffers.loading import PATH_OPTIONS
from rllib_mabuffers.shards import replay as sharded

from ..data.helpers import flat
from ..data.test_importing import as_hdf5
from .specimens import FIXTURES, SPECIMENS
from .test_damage import rewrite


def on_disk(place):
    replay = StepReplay(9, storage_dir=place)
    replay.add(np.zeros(99), 0, 0.0, np.ones(99), True, False)
    return replay


@pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda specimen: specimen.name)
def test_load_reads_only_the_snapshot(specimen, tmp_path):
    buffer, path, other = specimen.used(), tmp_path / "buffer", as_hdf5(flat([3]), tmp_path)
    buffer.save(path)
    paths = dict.fromkeys(PATH_OPTIONS, str(tmp_path / "made")) | {"demonstrations": str(other)}
    rewrite(path, lambda manifest: manifest["options"].update(paths))
    for allow_pickle in (False, True):
        with pytest.warns(UserWarning, match="load ignores the saved") as caught:
            loaded = load(path, allow_pickle=allow_pickle)
        assert sum("load ignores" in str(own.message) for own in caught) == len(paths)
        assert loaded.get_state() == buffer.get_state()
    assert set(tmp_path.iterdir()) == {path, other}


def test_every_option_that_takes_a_path_is_known_to_load():
    public = (getattr(rllib_mabuffers, name) for name in rllib_mabuffers.__all__)
    kinds = [own for own in public if isinstance(own, type) and issubclass(own, Buffer)]
    taken = [own for kind in kinds for own in inspect.signature(kind).parameters.values()]
    paths = {own.name for own in taken if "Path" in str(own.annotation) or "_dir" in own.name}
    assert paths | {"demonstrations"} == set(PATH_OPTIONS)


def test_the_caller_may_give_the_paths_again_and_a_pickle_keeps_them(tmp_path):
    on_disk(tmp_path / "old").save(tmp_path / "steps")
    PathReplayBuffer(9, log_dir=tmp_path / "old").save(tmp_path / "paths")
    with warnings.catch_warnings(action="error"):
        assert len(load(tmp_path / "steps", storage_dir=None)) == 1
        loaded = load(tmp_path / "steps", storage_dir=tmp_path / "new")
        assert list((tmp_path / "new").iterdir())
        load(tmp_path / "paths", log_dir=tmp_path / "logs").save_buffer(0)
        copy = pickle.loads(pickle.dumps(loaded))
    assert copy.get_state()["options"]["storage_dir"] == str(tmp_path / "new")
    assert (tmp_path / "logs" / "buffer" / "0.zip").exists()


def test_the_commands_use_no_path_from_the_snapshot(tmp_path):
    on_disk(None).save(path := tmp_path / "buffer")
    paths = {"storage_dir": str(tmp_path / "made"), "demonstrations": str(tmp_path / "absent")}
    rewrite(path, lambda manifest: manifest["options"].update(paths))
    export = ["export", str(path), str(tmp_path / "rows")]
    assert (main(["inspect", str(path)]), main(export)) == (0, 0)
    assert main([*export, "--storage-dir", str(tmp_path / "given")]) == 0
    assert {own.name for own in tmp_path.iterdir()} == {"buffer", "rows", "given"}


def test_shards_get_no_path_and_no_actor_options_from_the_snapshot(tmp_path, monkeypatch):
    started = []

    def start(_, shard_class, config, count, seed, actor_options):
        started.append((config.get("storage_dir"), actor_options))
        raise ConnectionError

    def change(manifest):
        manifest["options"]["actor_options"] = {"runtime_env": {"working_dir": str(tmp_path)}}
        manifest["options"]["replay_buffer_config"]["storage_dir"] = str(tmp_path / "made")

    (path := tmp_path / "buffer").write_bytes((FIXTURES / "v2" / "sharded.zip").read_bytes())
    rewrite(path, change)
    monkeypatch.setattr(sharded, "BatchShardBackend", start)
    with pytest.warns(UserWarning, match="saved storage_dir"), pytest.raises(ConnectionError):
        load(path)
    assert started == [(None, {})]


@pytest.mark.parametrize(
    ("fixture", "change"),
    [
        ("sharded", lambda own: own["replay_buffer_config"].update(type="marking.Buffer")),
        (
            "uniform",
            lambda own: own["underlying_buffer_config"].update(type="marking.ReplayBuffer"),
        ),
        ("steps", lambda own: own.update(hindsight={"reward_fn": "marking.reward"})),
    ],
)
def test_no_saved_name_is_imported(fixture, change, tmp_path, monkeypatch):
    (tmp_path / "marking.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "buffer").write_bytes((FIXTURES / "v2" / f"{fixture}.zip").read_bytes())
    rewrite(path, lambda manifest: change(manifest["options"]))
    with pytest.raises(ValueError, match="cannot read"):
        load(path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoints_snapshot_may_not_be_a_link_out_of_it(tmp_path, capsys):
    on_disk(None).save(tmp_path / "other")
    (checkpoint := tmp_path / "checkpoint").mkdir()
    (checkpoint / "replay_buffer.zip").symlink_to(tmp_path / "other")
    with pytest.raises(ValueError, match=r"replay_buffer\.zip' is a link.*cp -rL"):
        load(checkpoint)
    assert main(["inspect", str(checkpoint)]) == 1
    assert "is a link" in capsys.readouterr().err
    assert len(load(checkpoint / "replay_buffer.zip")) == 1
