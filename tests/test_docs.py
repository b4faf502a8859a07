"""The README and the docs: programs run, links lead somewhere, and no name is missing."""

import inspect
import re
from pathlib import Path

import pytest

import rllib_mabuffers

from .programs import ROOT, python_blocks, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
STARTS_RAY = re.compile(r"build_algo|Tuner\(|ShardedReplay\(")


def name_of(page):
    return str(page.relative_to(ROOT))


def program_of(page):
    blocks = [block for block in python_blocks(page) if not re.match(r"# Not run: \w", block)]
    return "\n".join(blocks)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if STARTS_RAY.search(program) else [])
        for page in PAGES
        if (program := program_of(page))
    ],
    ids=name_of,
)
def test_a_pages_blocks_run_as_one_program(page, tmp_path):
    program = program_of(page)
    start = "local_ray.start(num_cpus=4)" if STARTS_RAY.search(program) else ""
    (tmp_path / "page.py").write_text(f"from examples import local_ray\n{start}\n{program}")
    run_python(["page.py"], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ], link


def test_the_readme_lists_every_page_and_example():
    examples = [own for own in (ROOT / "examples").iterdir() if own.name[0] != "_"]
    wanted = {name_of(own) for own in PAGES[1:] + examples} - {"examples/local_ray.py"}
    assert wanted <= set(re.findall(r"\]\(([^)#]+)", PAGES[0].read_text()))


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    named = (own for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL))
    # Ray adds an argument to a class's methods once a test in this process has made it an actor.
    return {own.name for own in named} - {"self", "_ray_trace_ctx"}


@pytest.mark.parametrize("name", rllib_mabuffers.__all__)
def test_the_page_of_public_names_is_complete(name):
    _, common, *sections = Path(ROOT, "docs/reference/api.md").read_text().split("\n## ")
    own = next(section for section in sections if f"`{name}`" in section)
    lines, value = (common + own).splitlines(), getattr(rllib_mabuffers, name)

    def words_beside(label):
        return set(re.findall(r"\w+", " ".join(line for line in lines if label in line)))

    if not inspect.isclass(value):
        assert arguments_of(value) <= words_beside(f"`{name}`")
    elif name == "Game":
        assert arguments_of(value) <= words_beside("Its fields")
    elif "RLlib's configs" not in own:
        assert arguments_of(value) <= words_beside("The constructor")
        ours = [kind for kind in value.__mro__ if kind.__module__.startswith("rllib_mabuffers")]
        for member in {key for kind in ours for key in vars(kind) if key[0] != "_"}:
            method = getattr(value, member)
            arguments = arguments_of(method) if callable(method) else set()
            assert {member, *arguments} <= words_beside(f"`{member}`"), member
