import datetime
import json
import pickle
import random
import shutil
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import MultiAgentBatch

from rllib_mabuffers import load
from rllib_mabuffers.cli import main
from rllib_mabuffers.core.snapshot import manifest

from ..batches.helpers import prioritized, steps
from ..episodes import helpers as episodes
from ..helpers import file_size_limit
from ..storage.test_frames import stacks
from .specimens import SPECIMENS

SAVER = """
import sys, numpy as np, rllib_mabuffers
buffer = rllib_mabuffers.PathReplayBuffer(2000)
for version in range(1, 1000):
    rows = np.full((2000, 500), version, np.float32)
    buffer.add_path(dict(observations=rows, next_observations=rows, actions=rows[:, :1],
                         rewards=rows[:, 0], terminals=np.zeros(2000, bool)))
    print(version, flush=True)
    buffer.save(sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    buffer = prioritized()
    buffer.add(steps([1, 2, 3], infos=[{"day": datetime.date(2026, 1, 1)}] * 3))
    buffer.save(tmp_path / "pickled", allow_pickle=True)
    SPECIMENS[1].used().save(tmp_path / "buffer")
    return tmp_path / "buffer"


def rewrite(path, change):
    """Edit the manifest, and keep every checksum right."""
    with zipfile.ZipFile(path) as archive:
        members, comment = (
            {name: archive.read(name) for name in archive.namelist()},
            archive.comment,
        )
    manifest = json.loads(members["rllib_mabuffers.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, content in (members | {"rllib_mabuffers.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)


def first_columns(manifest):
    return manifest["policies"][0]["table"]["groups"][0]["rows"]["columns"]


@pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda specimen: specimen.name)
def test_random_damage_is_named_or_harmless(specimen, tmp_path):
    buffer, path, rng = specimen.used(), tmp_path / "buffer", random.Random(0)
    buffer.save(path)
    whole, state = path.read_bytes(), buffer.get_state()
    for cut in [0, 1, 40, len(whole) - 1, *rng.sample(range(len(whole)), 20)]:
        path.write_bytes(whole[:cut])
        with pytest.raises(ValueError, match="truncated" if cut < len(whole) - 20 else "snapshot"):
            load(path)
    refusals = []
    for _ in range(150):
        damaged = bytearray(whole)
        start = rng.randrange(len(whole))
        if rng.random() < 0.8:
            damaged[start] ^= 1 << rng.randrange(8)
        else:
            damaged[start : start + 8] = rng.randbytes(len(damaged[start : start + 8]))
        path.write_bytes(damaged)
        try:
            assert load(path).get_state() == state
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 75
    assert all("damaged" in refusal for refusal in refusals)


def test_foreign_files_are_named(tmp_path):
    np.savez(tmp_path / "other.npz", x=np.ones(3))
    (tmp_path / "other.pkl").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "other.txt").write_text("hi")
    for file in tmp_path.iterdir():
        with pytest.raises(ValueError, match="not a snapshot"):
            load(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=99), "version 99, newer"),
        (lambda m: m.update({"class": "register"}), "not one of this package's buffers"),
        (lambda m: m.update({"class": "os.system"}), "not one of this package's buffers"),
        (lambda m: first_columns(m)["t"]["values"]["$array"][2].append(10**12), "damaged"),
        (lambda m: first_columns(m)["t"]["values"]["$array"].__setitem__(1, "O"), "damaged"),
        (lambda m: m["options"].update(capacity=10**15), "capacity"),
    ],
)
def test_a_manifest_is_not_trusted(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_a_pickle_cannot_pass_for_plain(path):
    rewrite(path.with_name("pickled"), lambda m: first_columns(m)["infos"].update(pickled=False))
    with pytest.raises(ValueError, match="pickle that it does not declare"):
        load(path.with_name("pickled"))


def test_a_full_disk_leaves_the_previous_snapshot_and_no_litter(path):
    before, files = path.read_bytes(), set(path.parent.iterdir())
    buffer = prioritized()
    buffer.add(steps(np.ones((50, 1000))))
    with file_size_limit(50_000), pytest.raises(OSError, match="too large"):
        buffer.save(path)
    assert (path.read_bytes(), set(path.parent.iterdir())) == (before, files)


def test_a_kill_at_any_moment_leaves_the_old_snapshot_or_the_new(tmp_path):
    path, interrupted = tmp_path / "buffer", 0
    for moment in range(20):
        with subprocess.Popen([sys.executable, "-c", SAVER, path], stdout=subprocess.PIPE) as saver:
            try:
                saver.stdout.readline()
                start = time.perf_counter()
                saver.stdout.readline()  # One save is done, and the next begins.
                time.sleep((time.perf_counter() - start) * moment / 20)
            finally:
                saver.kill()
            begun = int([b"2", *saver.stdout][-1])
        interrupted += len(list(tmp_path.iterdir())) > 1
        loaded = load(path)
        (version,) = np.unique(loaded.random_batch(500)["next_observations"])
        assert (loaded.num_steps_can_sample(), version in (begun - 1, begun)) == (2000, True)
    assert interrupted
    loaded.save(path)
    assert list(tmp_path.iterdir()) == [path]


NAMES = ["columns", "$array", "$cell", "$dict", "frames", "groups", "key", "kind", "members"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("role", ["column", "member", "policy"])
def test_no_name_of_the_users_is_taken_for_the_manifests(name, role, tmp_path, capsys):
    days, buffer, path = np.array([datetime.date.min]), prioritized(), tmp_path / "buffer"
    columns = {name: days} if role == "column" else {"columns": {name: days}}
    buffer.add(MultiAgentBatch({name if role == "policy" else "p": steps([1], **columns)}, 1))
    buffer.save(path, allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle"):
        load(path)
    assert load(path, allow_pickle=True).get_state() == buffer.get_state()
    assert pickle.loads(pickle.dumps(buffer)).get_state() == buffer.get_state()
    assert main(["inspect", str(path)]) == 0
    assert "1 rows" in capsys.readouterr().out


def test_a_pickle_is_refused_where_it_is_read_whatever_the_manifest_lets_through(path, monkeypatch):
    monkeypatch.setattr(manifest._Place, "entering", lambda self, *_: self)
    with pytest.raises(ValueError, match=r"'infos'.*allow_pickle"):
        load(path.with_name("pickled"))


def episode_columns(manifest):
    return manifest["episodes"]["table"]["groups"][0]["rows"]["columns"]


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["episodes"]["running"][0][3][0].__setitem__(2, 1),
        lambda m: m["episodes"]["running"][0][3][0].__setitem__(2, 99),
        lambda m: m["episodes"]["running"][0][3][0].__setitem__(1, "no module"),
        lambda m: episode_columns(m)["obs"].update(shape=[1, 4, 4]),
        lambda m: episode_columns(m)["obs"].update(shape=[200, 2, 4]),
        lambda m: episode_columns(m).pop("actions"),
        lambda m: episode_columns(m).update(renamed=episode_columns(m).pop("actions")),
        lambda m: episode_columns(m).update(actions=episode_columns(m)["rewards"]),
        lambda m: episode_columns(m)["actions"]["values"]["$array"].__setitem__(1, "<f8"),
    ],
)
def test_a_manifest_whose_parts_do_not_go_together_is_refused(change, tmp_path):
    buffer = episodes.prioritized(frame_stack=4)
    obs = list(stacks(3, shape=(2, 2, 1)))
    buffer.add([episodes.chunk(0, 2, name, observations=obs) for name in "ab"])
    buffer.save(tmp_path / "buffer")
    rewrite(tmp_path / "buffer", change)
    with pytest.raises(ValueError, match="cannot read"):
        load(tmp_path / "buffer")


@pytest.mark.parametrize("folder", [".", "unzipped"])
def test_a_snapshot_that_was_unzipped_and_zipped_again_is_named(path, folder):
    shutil.unpack_archive(path, path.parent / "root" / folder, "zip")
    repacked = shutil.make_archive(path.parent / "again", "zip", path.parent / "root")
    with pytest.raises(ValueError, match="repacked"):
        load(repacked)
