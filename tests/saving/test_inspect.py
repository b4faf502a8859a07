import datetime
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import MultiAgentBatch

from rllib_mabuffers.cli import main

from ..batches.helpers import prioritized, steps
from .specimens import FIXTURES, SPECIMENS

NAME = "red\x1b[31m\n$"


@pytest.fixture
def path(tmp_path):
    buffer, infos = prioritized(8, replay_sequence_length=2), [{"day": datetime.date.min}] * 4
    batch = steps(np.ones((4, 3)), rewards=[0, 1, 2, np.nan], weights=[2, 2, 60, 60], infos=infos)
    buffer.add(MultiAgentBatch({NAME: batch}, 4))
    buffer.save(tmp_path / "buffer", allow_pickle=True)
    return str(tmp_path / "buffer")


def test_json_has_the_figures(path, capsys):
    assert main(["inspect", path, "--json"]) == 0
    policy = json.loads(capsys.readouterr().out)["policies"][NAME]
    assert (policy["rows"], policy["items"], policy["fill"]) == (4, 2, 0.5)
    assert policy["columns"]["obs"] == {"dtype": "float32", "shape": [3], "bytes": 48}
    assert (policy["priorities"]["min"], policy["priorities"]["max"]) == (2, 60)
    assert (policy["rewards"]["mean"], policy["rewards"]["not_finite"]) == (1, 1)
    assert (policy["ages"]["min"], policy["ages"]["max"]) == (0, 2)


def test_text_escapes_names_and_the_plot_is_an_image(path, capsys):
    assert main(["inspect", path, "--plot", path + ".png"]) == 0
    text = capsys.readouterr().out
    assert r"red\x1b[31m\n$: 4 rows" in text
    assert "\x1b" not in text
    assert Path(path + ".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("v*/*.zip")), ids=lambda p: p.stem)
def test_every_kind_of_snapshot_is_understood(fixture, capsys):
    assert main(["inspect", str(fixture)]) == 0
    assert " rows, " in capsys.readouterr().out


def test_a_bad_file_gets_one_line(path, capsys):
    Path(path).write_bytes(Path(path).read_bytes()[:500])
    assert main(["inspect", path]) == main(["inspect", path + "-missing"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert ("truncated" in first, "No such file" in second) == (True, True)


def test_the_installed_command_works_without_importing_ray(path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        Path(sys.executable).with_name("rllib-mabuffers"),
    ]
    done = subprocess.run([*command, "inspect", path], capture_output=True, text=True, check=True)
    assert "MultiAgentPrioritizedReplayBuffer" in done.stdout
    assert not {"ray", "torch"} & {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    "specimen", [s for s in SPECIMENS if s.kind.startswith("MultiAgent")], ids=lambda s: s.name
)
def test_inspect_and_stats_agree_on_bytes(specimen, tmp_path, capsys):
    buffer = specimen.used()
    buffer.save(tmp_path / "buffer")
    main(["inspect", str(tmp_path / "buffer"), "--json"])
    policies = json.loads(capsys.readouterr().out)["policies"]
    sizes = {f"policy_{name}": policy["bytes"] for name, policy in policies.items()}
    if specimen.name == "lockstep":
        sizes = {"policy___all__": sum(sizes.values())}
    stats = {name: own for name, own in buffer.stats().items() if name.startswith("policy_")}
    assert sizes == {
        name: own["est_size_bytes"] for name, own in stats.items() if own["num_entries"]
    }


def test_a_checkpoints_directory_stands_for_its_snapshot(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 1
    assert "store_buffer_in_checkpoints" in capsys.readouterr().err
    shutil.unpack_archive(FIXTURES / "v1" / "checkpoints" / "dqn.zip", tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0
    assert "p1: " in capsys.readouterr().out
