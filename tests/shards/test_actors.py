"""Other processes as users, and shards that stall or die."""

import logging
import os
import signal
import threading
import time

import numpy as np
import pytest
import ray
from ray import cloudpickle
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rllib_mabuffers import ShardedReplay
from rllib_mabuffers.shards.client import ShardClient
from rllib_mabuffers.shards.placement import shard_options
from tests.batches.helpers import P
from tests.helpers import task_events
from tests.shards.helpers import EXACT, kill, ranked, sharded, until, weight_of


@pytest.mark.usefixtures("ray_running")
@pytest.mark.slow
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

    # The keeper takes the successor with it, but neither the first shard nor the counts.
    successor, first, second = replay._backend.client.handles[1], stats["shard_0"], stats["shard_1"]
    os.kill(
        ray.get(replay._backend.client.supervisor.__ray_call__.remote(lambda _: os.getpid())),
        signal.SIGKILL,
    )
    until(lambda: replay.stats()["shard_restarts"] == 2)
    assert replay.stats()["lost_items"] == 4 + second[f"policy_{P}"]["num_entries"]
    assert replay._backend.client.handles[1].generation > successor.generation
    ray.get(producer.add.remote([ranked(30, 31), ranked(31, 32)]))
    assert len(replay) == first[f"policy_{P}"]["num_entries"] + 2

    replay.close()
    kill(replay._backend.client.supervisor)
    with pytest.raises(RuntimeError, match="closed"):
        replay.stats()
    with pytest.raises(RuntimeError, match="closed"):
        replay.set_state({})
    ray.kill(producer)


@pytest.mark.usefixtures("ray_running")
def test_named_shards_in_a_placement_group(monkeypatch):
    group = placement_group([{"CPU": 1}])
    strategy = PlacementGroupSchedulingStrategy(group)
    options = {"name": "r", "get_if_exists": True, "scheduling_strategy": strategy}
    with pytest.warns(UserWarning, match="'get_if_exists'"):
        replay = ShardedReplay(EXACT, 2, actor_options=options)
    replay.add(ranked(2, 5))
    assert len(replay) == 3
    assert [ray.get_actor(name) for name in ("r-0", "r-1")] == replay.shards
    with pytest.raises(ValueError, match="r-0"):
        ShardedReplay(EXACT, 2, actor_options={"name": "r"})

    state, send = replay.get_state(), ShardClient.send

    def kill_before_adopting(client, method, arguments):
        if method == "adopt":
            kill(client.handles[0].actor)
        return send(client, method, arguments)

    monkeypatch.setattr(ShardClient, "send", kill_before_adopting)
    with pytest.raises(ConnectionError, match=r"shard 0 was lost.*load it again"):
        replay.set_state(state)
    assert ray.get_actor(f"r-{replay._backend.client.handles[0].generation}") == replay.shards[0]
    replay.close()
    remove_placement_group(group)


@pytest.mark.usefixtures("ray_running")
def test_a_shard_with_nowhere_to_start_is_an_error():
    class Empty:
        """A shard that needs no RLlib, and so starts quickly."""

        def __init__(self, generation):
            pass

        def ping(self):
            pass

    group = placement_group([{"CPU": 1}])
    options = {"scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
    client = ShardClient.started(cloudpickle.dumps(Empty), 1, options)
    assert client.call_all("ping") == {0: None}
    remove_placement_group(group)
    with pytest.raises(ray.exceptions.RayError, match="placement group"):
        until(lambda: client.call_all("ping") is None)
    client.close()


@pytest.mark.parametrize(
    "option",
    [
        {"max_restarts": 3},
        {"max_task_retries": -1},
        {"max_concurrency": 4},
        {"lifetime": "detached"},
    ],
    ids=str,
)
def test_actor_options_that_cannot_apply_are_named(option):
    with pytest.warns(UserWarning, match=f"actor option '{next(iter(option))}'"):
        assert shard_options(option) == shard_options({"max_restarts": 0})


@pytest.mark.usefixtures("warm")
@pytest.mark.slow
def test_calls_leave_no_task_events():
    def task_ids():
        return {event.task_id.hex() for event in task_events()}

    client = ray.get(ray.put(sharded()))._backend.client
    calls = [*client.send("status", {0: (), 1: ()}), client.supervisor.losses.remote()]
    ray.get(calls)
    later = client.supervisor.losses.options(enable_task_events=True).remote()
    until(lambda: later.task_id().hex() in task_ids())
    assert not task_ids() & {call.task_id().hex() for call in calls}
