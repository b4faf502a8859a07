import os
import shutil
import subprocess
import sys
from pathlib import Path

import rllib_mabuffers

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


def test_every_public_name_can_be_imported():
    assert all(callable(getattr(rllib_mabuffers, name)) for name in rllib_mabuffers.__all__)
    assert not hasattr(rllib_mabuffers, "MultiAgentTypo")
