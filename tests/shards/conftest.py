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
from rllib_mabuffers.shards.actors import ShardHandle
from rllib_mabuffers.shards.client import ShardClient


def _host(shard, recipe, generation):
    type(shard).__init__(shard, recipe, generation)


def _keep(supervisor, recipe, key, shards):
    def start_in_place(recipe, generation, _):
        actor = shards[generation % len(shards)]
        ray.get(actor.__ray_call__.remote(_host, recipe, generation))
        return ShardHandle(actor, generation)

    type(supervisor).__init__(supervisor, recipe, len(shards), {}, key)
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
    monkeypatch.setattr(ShardClient, "started", functools.partial(_take_over, _actors))
    monkeypatch.setattr(ShardClient, "close", lambda _: None)


def _take_over(pools, recipe, count, _):
    supervisor, key = pools[count]._backend.client.supervisor, uuid.uuid4().bytes
    shards = [handle.actor for handle in pools[count]._backend.client.handles]
    handles = [ShardHandle(actor, generation) for generation, actor in enumerate(shards)]
    calls = [actor.__ray_call__.remote(_host, recipe, generation) for actor, generation in handles]
    ray.get([*calls, supervisor.__ray_call__.remote(_keep, recipe, key, shards)])
    return ShardClient(supervisor, handles, key)


cloudpickle.register_pickle_by_value(sys.modules[__name__])
