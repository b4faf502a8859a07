"""The benchmarks are listed and described, and those that need no peer can start."""

import importlib
import re

import pytest

from benchmarks.__main__ import summaries

from .programs import ROOT, run_python

PEERS = ("cpprb", "stable_baselines3", "tianshou", "torchrl")


def test_one_command_lists_those_that_the_docs_describe():
    listed = re.findall(r"^(\w+)  +\S", run_python(["-m", "benchmarks"], ROOT), re.MULTILINE)
    described = re.findall(r"`(\w+)[ `]", (ROOT / "docs" / "benchmarks.md").read_text())
    assert set(listed) == set(summaries()) <= set(described)
    assert "whole_runs" in listed


@pytest.mark.parametrize("name", summaries())
def test_a_benchmark_shows_its_options(name, monkeypatch, capsys):
    try:
        module = importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        pytest.skip(f"it needs {error.name}")
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        module.main()
    assert summaries()[name].split()[0] in capsys.readouterr().out
