"""Steps a second of this Ape-X and of Ray 2.8.1's, in turn.

Ray 2.8.1 needs an environment of its own, which docs/benchmarks.md sets up. Pass its interpreter:

    python -m benchmarks.apex_throughput ray281/bin/python
"""

from examples import local_ray

import json
import subprocess
import sys
import time
from pathlib import Path

import ray  # Ray 2.8.1 brings its own psutil, so this comes first.

from .common.apex import CARTPOLE, NUM_CPUS, steps
from .common.measure import cpu_seconds
from .common.report import Ratio, begin, print_table

MARK = "rates: "


def measure(seconds: float) -> list[float]:
    """Steps sampled and trained a second, and CPU time a step, with whichever Ray this is."""
    if ray.__version__ == "2.8.1":
        from ray.rllib.algorithms.apex_dqn import ApexDQN
    else:
        from rllib_mabuffers import ApexDQN
    # Ray 2.8.1 asks a cloud metadata address about any TPU that it finds.
    local_ray.start(num_cpus=NUM_CPUS, resources={"TPU": 0}, _node_ip_address="127.0.0.1")
    algorithm = ApexDQN(config=CARTPOLE | {"seed": 0})
    while not steps(algorithm.train())[1]:  # Start-up and filling are not timed.
        pass
    before = after = steps(algorithm.train())
    start, cpu = time.perf_counter(), cpu_seconds()
    while (elapsed := time.perf_counter() - start) < seconds:
        after = steps(algorithm.train())
    sampled, trained = after[0] - before[0], after[1] - before[1]
    rates = [sampled / elapsed, trained / elapsed, (cpu_seconds() - cpu) / sampled * 1e3]
    algorithm.stop()
    ray.shutdown()
    return rates


def run(python: str, seconds: float) -> list[float]:
    program = f"from {__spec__.name} import measure; print({MARK!r}, measure({seconds}))"
    command = [python, "-u", "-c", program]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.partition(MARK)[2].splitlines()[0])


def main() -> None:
    args = begin(
        __doc__,
        old_python={"nargs": "?", "help": "the interpreter that has Ray 2.8.1"},
        seconds={"type": float, "default": 40, "help": "timed, for each"},
    )
    ours = run(sys.executable, args.seconds)
    rows = [[f"rllib_mabuffers on Ray {ray.__version__}", *ours]]
    if args.old_python:
        old = run(str(Path(args.old_python).absolute()), args.seconds)
        rows += [
            ["Ray 2.8.1", *old],
            ["ratio", *(Ratio(a / b) for a, b in zip(ours, old, strict=True))],
        ]
    print_table(["Ape-X", "sampled steps/s", "trained steps/s", "CPU ms a sampled step"], rows)


if __name__ == "__main__":
    main()
