"""Other processes as users, and shards that stall or die."""

import logging
import threading
import time

import numpy as np
import pytest
import ray

from tests.batches.helpers import P
from tests.shards.helpers import kill, ranked, sharded, until, weight_of


@pytest.mark.usefixtures("ray_running")
def test_producers_add_directly_wait_for_slow_shards_and_outlive_dead_ones(caplog, tmp_path):
    @ray.remote(num_cpus=0)
    class Producer:
        def __init__(self, replay):
            self.replay = replay

        def add(self, batches):
            for batch in batches:
                self.replay.add(batch)

    replay = sharded()
    producer = Producer.remote(replay)
    ray.get(producer.add.remote([ranked(2, 5), ranked(5, 8)]))
    assert sorted(weight_of(replay)) == list(range(2, 8))
    old_ids = np.unique(replay.sample(500)[P]["batch_indexes"])

    # A stalled shard holds its producer up: the second batch is not even sent.
    stalled, go = tmp_path / "stalled", tmp_path / "go"

    def stall(_):
        stalled.touch()
        while not go.exists():
            time.sleep(0.01)

    replay.add(ranked(8, 9))
    replay.shards[1].__ray_call__.remote(stall)
    until(stalled.exists)
    sent = []

    def produce():
        for first in (9, 10):
            sent.append(first)
            replay.add(ranked(first, first + 1))

    thread = threading.Thread(target=produce)
    thread.start()
    until(lambda: sent)
    thread.join(0.5)
    assert sent == [9]
    go.touch()
    thread.join()
    assert len(replay) == 9

    dead = replay.shards[1]
    kill(dead)
    with caplog.at_level(logging.WARNING):
        survivors = weight_of(replay)
    assert len(survivors) == 5
    assert "shard 1 died" in caplog.text
    assert "lost the 4 items" in caplog.text
    assert replay.shards[1] != dead

    # The producer finds the successor by itself, whose ids start over.
    def refilled():
        ray.get(producer.add.remote([ranked(20, 23)]))
        return replay.stats().get("shard_1", {}).get(f"policy_{P}")

    until(lambda: replay.stats()["num_shards_up"] == 2)
    until(refilled)
    replay.update_priorities({P: (old_ids, np.full(6, 1000.0))})
    stats = replay.stats(debug=True)
    assert stats["shard_1"][f"policy_{P}"]["priority_max"] == 22
    assert (stats["shard_restarts"], stats["lost_items"], stats["stale_updates"]) == (1, 4, 3)

    replay.close()
    kill(replay._roster.keeper)
    with pytest.raises(RuntimeError, match="closed"):
        replay.stats()
    ray.kill(producer)
