"""Keeps Ray on this machine. The examples, tests and benchmarks all start Ray through it.

By default Ray finds its address through a public DNS server, asks cloud metadata addresses
which provider it runs on, and reports usage. Importing this module switches all three off.
"""

import atexit
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

if "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
    raise ImportError("import examples.local_ray before Ray, which reads its settings on import")

USER_HOME = Path.home()

# The metadata look-up is skipped only if this file exists in the home directory.
if not (USER_HOME / "ray_bootstrap_config.yaml").exists():
    _home = tempfile.mkdtemp(prefix="rllib-mabuffers-")
    atexit.register(shutil.rmtree, _home, ignore_errors=True)
    Path(_home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ["HOME"] = _home

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "disabled"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # The node's address is 127.0.0.1.


def start(**options: object) -> None:
    """Start a Ray instance of this process's own."""
    import ray

    defaults = {"include_dashboard": False, "logging_level": logging.ERROR}
    ray.init(address="local", **defaults | options)
