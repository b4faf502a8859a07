"""An interrupt leaves every change whole or absent, in all shards."""

import itertools
import os
import random
import signal
import threading

import numpy as np
import pytest
import ray
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers.core import snapshots as snapshot
from rllib_mabuffers.core.common.guard import signals_waiting
from rllib_mabuffers.core.mixture import ID_BITS
from tests.batches.helpers import P, held, prioritized
from tests.faults.test_interrupts import until_interrupted
from tests.shards.helpers import sharded

OPTIONS = {"storage_unit": "episodes"}


@pytest.fixture(autouse=True)
def _interruptible():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def twins(number):
    """An episode for each of two shards, so that both hold the same if every change is whole."""
    both = {"obs": [number] * 2, "rewards": [number] * 2, "terminateds": [True] * 2}
    return SampleBatch(both | {"eps_id": [0, 1], "t": [0, 0]})


def saved_shards(path):
    contents = []
    with snapshot.opened(path, False) as dump:
        for node in dump["shards"]:
            buffer = prioritized(2, **OPTIONS | {"alpha": 0})
            buffer._backend.restore(node["buffer"])
            assert held(buffer) == held(buffer, column="rewards")
            contents.append((buffer.num_added, held(buffer), buffer.priorities().tolist()))
    return contents


def interrupt(call, delay):
    """Repeat `call` until a real SIGINT ends it."""
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    with until_interrupted() as turns:
        timer.start()
        for _ in turns:
            call()
    timer.join()


@pytest.mark.usefixtures("warm")
def test_interrupts_at_random_moments_tear_nothing(tmp_path):
    replay, numbers, path = sharded(capacity=4, **OPTIONS), itertools.count(1), tmp_path / "replay"
    replay.add(twins(0))
    state = replay.get_state()
    replay.save(path)

    def add():
        replay.add(twins(next(numbers)))

    def update():
        own = replay.sample(1)[P]["batch_indexes"][0] % 2**ID_BITS
        replay.update_priorities({P: ([own, own + 2**ID_BITS], np.full(2, next(numbers)))})

    calls = [add, add, update, update, replay.stats, lambda: replay.set_state(state)]
    calls += [replay.get_state, lambda: replay.save(path)]
    for turn in range(200):
        slow = turn % len(calls) > 4
        interrupt(calls[turn % len(calls)], random.uniform(0, 0.1 if slow else 0.01))
        if turn % 3 == 0:
            replay.save(path)
        first, second = saved_shards(path)
        assert first == second
    transfers = [s.__ray_call__.remote(lambda s: len(s._server._transfers)) for s in replay.shards]
    assert ray.get(transfers) == [0, 0]
    thread = threading.Thread(target=add)  # No lock has stayed with this thread.
    thread.start()
    thread.join(120)
    assert not thread.is_alive()


def test_a_held_interrupt_arrives_after_the_step():
    done = []

    def step():
        signal.raise_signal(signal.SIGINT)
        done.append(True)

    with pytest.raises(KeyboardInterrupt), signals_waiting():
        step()
    assert done
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
