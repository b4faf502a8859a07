"""The main benchmark's operations beside those of an earlier commit, in turn."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from .measure import Ratio, in_turn, print_machine, print_table
from .operations import CAPACITY, operations
from .peers import PEERS, Ours, filled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    print_machine()
    with tempfile.TemporaryDirectory() as directory:
        # The package's imports are all relative, so it works under another name.
        archive = ["git", "archive", "--prefix=earlier/", f"{commit}:rllib_mabuffers"]
        files = subprocess.check_output(archive, cwd=Path(__file__).parent.parent)
        subprocess.run(["tar", "-x", "-C", directory], input=files, check=True)
        sys.path.append(directory)
        PEERS[commit] = type("Earlier", (Ours,), {"package": importlib.import_module("earlier")})
        calls = {name: operations(filled(name, CAPACITY)) for name in (commit, "ours")}
        rows = []
        for operation in calls["ours"]:
            before, now = in_turn({n: own[operation] for n, own in calls.items()}, 21).values()
            rows.append([operation, before, now, Ratio(now / before)])
    print_table(["µs a call", commit, "now", "ratio"], rows)


if __name__ == "__main__":
    main()
