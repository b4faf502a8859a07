"""What the linters cannot see of the rule that fronts use the core through its interface."""

import ast
from pathlib import Path

import pytest

from rllib_mabuffers import core

PACKAGE = Path(core.__file__).parents[1]
FRONTS = [path for path in sorted(PACKAGE.rglob("*.py")) if PACKAGE / "core" not in path.parents]
PARTS_OF_A_TABLE = {"selector", "clock", "spans", "groups", "retired", "ends"}
OF_A_QUERY = {"query.groups", "learner.groups"}


def nodes(paths, kind):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield f"{path.relative_to(PACKAGE)}:{node.lineno}", node


def test_no_front_reaches_for_the_parts_of_a_table():
    found = [pair for pair in nodes(FRONTS, ast.Attribute) if pair[1].attr in PARTS_OF_A_TABLE]
    assert [at for at, node in found if ast.unparse(node) not in OF_A_QUERY] == []


def test_no_algorithm_takes_a_buffers_lock():
    attributes = nodes((PACKAGE / "algorithms").rglob("*.py"), ast.Attribute)
    assert [at for at, node in attributes if node.attr in ("guard", "lock")] == []


def test_every_export_is_used_by_a_front():
    imports = [node for _, node in nodes(FRONTS, ast.ImportFrom) if node.module == "core"]
    assert {alias.name for node in imports for alias in node.names} == set(core.__all__)


@pytest.mark.parametrize("column", ["obs", "new_obs", "actions", "rewards", "infos", "terminateds"])
def test_the_core_knows_no_column_by_name(column):
    constants = nodes((PACKAGE / "core").rglob("*.py"), ast.Constant)
    assert [at for at, node in constants if node.value == column] == []
