"""Starting a shard means importing RLlib, so the tests share their actors."""

from examples import local_ray

import functools
import sys
import uuid

import pytest
import ray
from ray import cloudpickle

from rllib_mabuffers import ShardedReplay
from rllib_mabuffers.shards import actors
from rllib_mabuffers.shards.actors import Seat
from rllib_mabuffers.shards.client import Roster


def _host(shard, recipe, life):
    type(shard).__init__(shard, recipe, life)


def _keep(keeper, recipe, key, shards):
    def start_in_place(recipe, life, _):
        actor = shards[life % len(shards)]
        ray.get(actor.__ray_call__.remote(_host, recipe, life))
        return Seat(actor, life)

    type(keeper).__init__(keeper, recipe, len(shards), {}, key)
    actors.start_shard = start_in_place


@pytest.fixture(scope="package")
def _actors():
    if not ray.is_initialized():
        local_ray.start(num_cpus=8, object_store_memory=500 * 2**20)
    pools = [ShardedReplay({}, count) for count in (2, 3)]
    yield {len(pool.shards): pool for pool in pools}
    for pool in pools:
        pool.close()


@pytest.fixture
def warm(_actors, monkeypatch):
    """A new `ShardedReplay` of 2 or 3 shards takes over the processes of the one before.

    So does the successor of a shard that is taken for dead.
    """
    monkeypatch.setattr(Roster, "started", functools.partial(_take_over, _actors))
    monkeypatch.setattr(Roster, "close", lambda _: None)


def _take_over(pools, recipe, count, _):
    keeper, key = pools[count]._roster.keeper, uuid.uuid4().bytes
    shards = [seat.actor for seat in pools[count]._roster.seats]
    seats = [Seat(actor, life) for life, actor in enumerate(shards)]
    calls = [actor.__ray_call__.remote(_host, recipe, life) for actor, life in seats]
    ray.get([*calls, keeper.__ray_call__.remote(_keep, recipe, key, shards)])
    return Roster(keeper, seats, key)


cloudpickle.register_pickle_by_value(sys.modules[__name__])
