import contextlib
import subprocess
import sys
import time

import numpy as np

from rllib_mabuffers import Game
from tests.helpers import assert_same

OPTIONS = {"window_size": 20, "unroll_steps": 3, "td_steps": 4, "discount": 0.9, "seed": 0}
ARGUMENTS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


def make_game(moves=6, seed=0, width=3, shape=(2,), **changes):
    rng = np.random.default_rng(seed)
    fields = {
        "observations": rng.random((moves + 1, *shape), np.float32),
        "actions": rng.integers(width, size=moves, dtype=np.int32),
        "rewards": rng.standard_normal(moves, np.float32),
        "root_values": rng.standard_normal(moves, np.float32),
        "policies": rng.dirichlet(np.ones(width), moves).astype(np.float32),
        "to_plays": rng.integers(2, size=moves + 1, dtype=np.int32),
        "metadata": {"agent_id": b"agent %d" % (seed % 2)},
        "truncated": seed % 3 == 1,
    }
    return Game(**fields | changes)


def assert_same_games(left, right):
    assert_same(list(map(vars, left)), list(map(vars, right)))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def server_process(*arguments, stderr=None, program=("-m", "rllib_mabuffers")):
    """The serve command's process and its address."""
    command = [sys.executable, *program, "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()
