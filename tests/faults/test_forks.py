import gc
import os
import threading
from functools import partial

import numpy as np
import pytest

from ..batches.helpers import P, distinct, prioritized, steps


def passes_in_a_child(check):
    if not (child := os.fork()):
        status = 1
        try:
            check()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def rows(value):
    return steps(np.full((4, 100), value), rewards=np.full(4, value))


def test_a_child_may_not_use_files_that_its_parent_goes_on_changing(tmp_path):
    buffers = [prioritized(4, storage_dir=tmp_path)]
    buffers[0].add(rows(1))
    files = list(tmp_path.iterdir())

    def is_refused():
        buffer = buffers.pop()
        for call in (partial(buffer.add, rows(2)), partial(buffer.replay_buffers[P].sample, 1)):
            with pytest.raises(RuntimeError, match=r"storage_dir.*forked"):
                call()
        del buffer, call
        gc.collect()

    assert passes_in_a_child(is_refused)
    assert (buffers[0].sample(9)[P]["obs"] == 1).all()
    assert list(tmp_path.iterdir()) == files


def test_a_child_may_use_a_buffer_that_has_no_files_yet(tmp_path):
    buffer = prioritized(4, storage_dir=tmp_path)
    prioritized(4).add(rows(0))  # Compiles the kernels.
    assert passes_in_a_child(lambda: buffer.add(rows(2)))
    buffer.add(rows(1))
    assert distinct(buffer, column="rewards") == [1]


def test_a_fork_beside_a_thread_that_adds_gets_a_whole_buffer():
    buffer, stop = prioritized(40), threading.Event()

    def add():
        while not stop.is_set():
            buffer.add(rows(buffer.num_added // 4))

    def is_whole():
        buffer.add(rows(buffer.num_added // 4))
        batch = buffer.sample(200)[P]
        assert (batch["obs"][:, 0] == batch["rewards"]).all()
        assert (batch["batch_indexes"] // 4 == batch["rewards"]).all()

    is_whole()
    thread = threading.Thread(target=add)
    thread.start()
    try:
        assert all(passes_in_a_child(is_whole) for _ in range(10))
    finally:
        stop.set()
        thread.join()
