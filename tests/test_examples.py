"""Every example, run briefly from its command line."""

import re

import pytest

import rllib_mabuffers

from .programs import ROOT, run_python

RETURN = r"return +-?\d"
# Arguments that take each one past its first update, and what it must then print.
SHORT = {
    "apex_cartpole": ("--steps 1500", RETURN),
    "atari": ("--steps 300 --warm-up 200", r"300 steps .* [\d,]+ bytes a step"),
    "bootstrapped_dqn": ("--steps 5000", r"\n +5,\d{3} +\d+"),
    "central_critic": ("--episodes 100", RETURN),
    "league": ("--iterations 1", r"won \d+%"),
    "muzero": ("--steps 40 --actors 1 --envs 8 --simulations 4 --replay grpc", r"times random"),
    "plain_dqn": ("--steps 4000", RETURN),
    "qmix_foraging": ("--steps 1400 --checkpoint saved", RETURN),
    "qmix_spread": ("--iterations 2", RETURN),
    "r2d2_cartpole": ("--steps 3000", RETURN),
    "simple_spread": ("--iterations 2", RETURN),
    "tic_tac_toe": ("--games 150", r"150 games  wins +\d"),
    "tune_from_yaml": ("search.yaml --results results", RETURN),
}


def test_no_example_is_left_out():
    names = {own.stem for own in (ROOT / "examples").iterdir() if own.suffix in ("", ".py")}
    assert {name for name in names if name[0] != "_"} == {*SHORT, "demo", "local_ray"}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORT)
def test_an_example_runs(name, tmp_path):
    search = (ROOT / "examples" / "buffer_search.yaml").read_text()
    shorter = search.replace("iteration: 3", "iteration: 2").replace("[1e3, 1e5]", "[1e3]")
    (tmp_path / "search.yaml").write_text(shorter)
    arguments, expected = SHORT[name]
    assert re.search(expected, run_python(["-m", f"examples.{name}", *arguments.split()], tmp_path))


@pytest.mark.slow
def test_the_demo_shows_the_gain(tmp_path):
    printed = run_python(["-m", "examples.demo", "--steps", "1600"], tmp_path)
    rows = re.findall(r"^(RLlib|our \w+) +\d+ +[\d,]+ +([\d,]+)$", printed, re.MULTILINE)
    sizes = {setup: int(size.replace(",", "")) for setup, size in rows}
    assert 0 < sizes["our buffer"] == sizes["our DQNConfig"] < sizes["RLlib"] / 2
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_examples_use_only_public_names():
    for path in (ROOT / "examples").rglob("*.py"):
        text = path.read_text()
        imported = re.findall(r"from rllib_mabuffers import (.*)", text)
        names = re.findall(r"rllib_mabuffers\.(\w+)", text) + re.findall(r"\w+", " ".join(imported))
        assert set(names) <= set(rllib_mabuffers.__all__), path
