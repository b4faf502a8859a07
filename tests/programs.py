"""Running a program as a user would: in a process and a directory of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def blocks_of(text):
    """The (language, code) of each block in a page."""
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_python(arguments, directory, path=ROOT):
    """What the program printed. It must end without an error."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not done.returncode, done.stdout[-2000:] + done.stderr[-5000:]
    return done.stdout
