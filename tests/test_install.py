import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rllib_mabuffers

from .programs import ROOT, blocks_of, run_python

PROGRAM = """
import sys, rllib_mabuffers
buffer = rllib_mabuffers.PathReplayBuffer(4)
buffer.add_sample([1.0], [0.0], 2.0, [3.0], False)
print(rllib_mabuffers.__file__, buffer.random_batch(1)["rewards"].item(), "ray" in sys.modules)
"""


def test_it_works_where_no_cache_can_be_written(tmp_path):
    """Files stand where the cache directories would go, which stops even root."""
    package, blocked = tmp_path / "rllib_mabuffers", tmp_path / "blocked"
    source = Path(rllib_mabuffers.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [
        blocked,
        *(init.with_name("__pycache__") for init in package.rglob("__init__.py")),
    ]:
        path.touch()
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ | homes, capture_output=True
    )
    assert done.stdout.decode().split() == [str(package / "__init__.py"), "2.0", "False"], (
        done.stderr
    )


@pytest.mark.slow
def test_the_readmes_first_program_runs_from_an_installed_wheel(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
    offline = ["--no-index", "--no-deps", "--disable-pip-version-check"]
    run_python(["-m", "pip", "wheel", *offline, "--no-build-isolation", source], tmp_path, site)
    (wheel,) = tmp_path.glob("rllib_mabuffers-*.whl")
    run_python(["-m", "pip", "install", *offline, "--target", site, wheel], tmp_path, site)

    def files(root):
        package = (own for own in (root / "rllib_mabuffers").rglob("*") if own.is_file())
        return {own.relative_to(root) for own in package if own.suffix != ".pyc"}

    assert files(site) == files(source)
    work.mkdir()
    shutil.copy(ROOT / "examples" / "local_ray.py", work)
    first = next(
        own for kind, own in blocks_of((ROOT / "README.md").read_text()) if kind == "python"
    )
    last = "import rllib_mabuffers\nprint(rllib_mabuffers.__file__)\n"
    (work / "first.py").write_text(f"import local_ray\nlocal_ray.start()\n{first}{last}")
    *_, mean, imported = run_python(["first.py"], work, site).splitlines()
    assert float(mean) > 0
    assert Path(imported).is_relative_to(site)


def test_every_public_name_can_be_imported():
    assert all(callable(getattr(rllib_mabuffers, name)) for name in rllib_mabuffers.__all__)
    assert not hasattr(rllib_mabuffers, "MultiAgentTypo")


def test_a_kernels_cache_is_neither_stale_nor_fatal(tmp_path):
    package = tmp_path / "rllib_mabuffers"
    source = Path(rllib_mabuffers.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))

    def run(prelude=""):
        program = prelude + (
            "from rllib_mabuffers.core.selection import masses\n"
            "print(masses._mass(2.0, 1.0), len(masses._mass.stats.cache_hits))\n"
            "import numpy as np; from rllib_mabuffers.core.trajectories import kernels\n"
            "links, about, row = np.zeros((1, 5), np.int32), np.arange(4)[None], np.zeros(1, int)\n"
            "print(kernels.origins(links, about, row, row, 0)[1, 0])"
        )
        done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
        assert not done.returncode, done.stderr
        return done.stdout.decode().split()

    no_writing = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    assert run(no_writing) == run() == ["2.0", "0", "2"]
    for pattern in ("*.nbc", "*.nbi"):
        for cache in package.rglob(pattern):
            cache.write_bytes(b"")
        assert run() == ["2.0", "0", "2"]
    assert run() == ["2.0", "1", "2"]
    links = package / "core" / "trajectories" / "links.py"  # The kernel takes a constant from it.
    links.write_text(links.read_text() + "EPISODE = 3\n")
    assert run() == ["2.0", "0", "3"]
