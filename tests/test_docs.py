"""The README and the docs: programs run, links lead somewhere, and no name is missing."""

import contextlib
import inspect
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import rllib_mabuffers

from .games.helpers import make_game, server_process
from .programs import ROOT, blocks_of, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RELEASE = "c6e9af0"
# That release has a block that needs a cluster, and a command with a placeholder for a path.
NOT_RUNNABLE = re.compile(r"(?ms)^```python\n# Not run:.*?^```|^rllib-mabuffers \w+ path/to/[^\n]*")
STARTS_RAY = re.compile(r"build_algo|Tuner\(|ShardedReplay\(")


def name_of(page):
    return str(page.relative_to(ROOT))


def commands_in(code, name):
    """The arguments of each line that runs `rllib-mabuffers name`."""
    lines = (shlex.split(line, comments=True) for line in code.splitlines())
    return [own[1:] for own in lines if own[:2] == ["rllib-mabuffers", name]]


def program_of(text):
    """A page's Python, and its commands on the files that the Python writes."""
    parts = []
    for language, code in blocks_of(text):
        if language == "python":
            parts.append(code)
        elif language == "sh":
            for arguments in commands_in(code, "inspect") + commands_in(code, "export"):
                parts.append(
                    f"import rllib_mabuffers.cli as cli\nassert not cli.main({arguments})\n"
                )
    return "\n".join(parts)


def run(program, directory):
    """In an empty directory. One that starts Ray has a process of its own."""
    if STARTS_RAY.search(program):
        start = "from examples import local_ray\nlocal_ray.start(num_cpus=4)\n"
        (directory / "page.py").write_text(start + program)
        run_python(["page.py"], directory)
    else:
        with contextlib.chdir(directory):
            exec(program, {"__name__": "__main__"})


def released_programs():
    """Those of release 0.2 that today's pages do not have. A copy without history has none."""

    def git(*arguments):
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout

    current = {program_of(page.read_text()) for page in PAGES}
    for name in git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").splitlines():
        if name.endswith(".md"):
            text = re.sub(NOT_RUNNABLE, "", git("show", f"{RELEASE}:{name}"))
            if (program := program_of(text)) and program not in current:
                yield pytest.param(program, id=name)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if STARTS_RAY.search(program) else [])
        for page in PAGES
        if (program := program_of(page.read_text()))
    ],
    ids=name_of,
)
def test_a_pages_blocks_run_as_one_program(page, tmp_path):
    run(program_of(page.read_text()), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("program", list(released_programs()))
def test_the_programs_of_the_last_release_still_run(program, tmp_path):
    run(program, tmp_path)


def test_the_servers_command_serves():
    blocks = blocks_of((ROOT / "docs" / "reference" / "muzero.md").read_text())
    ((_, *flags),) = commands_in("".join(code for kind, code in blocks if kind == "sh"), "serve")
    with (
        server_process(*flags, "--port=0") as (_, address),
        rllib_mabuffers.RemoteGameReplay(address) as client,
    ):
        client.save_game(make_game())
        assert client.num_games() == 1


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
