"""Starting a shard means importing RLlib, so the tests share their actors."""

from examples import local_ray

import functools
import sys

import pytest
import ray
from ray import cloudpickle

from rllib_mabuffers import ShardedReplay
from rllib_mabuffers.shards.actors import Seat
from rllib_mabuffers.shards.roster import Roster


def _host(shard, recipe, life):
    type(shard).__init__(shard, recipe, life)


def _seat(keeper, recipe, seats):
    keeper._recipe, keeper._seats, keeper._next_life = recipe, seats, len(seats)


@pytest.fixture(scope="module")
def _actors():
    if not ray.is_initialized():
        local_ray.start(num_cpus=8, object_store_memory=500 * 2**20)
    pools = [ShardedReplay({}, count) for count in (2, 3)]
    yield {len(pool.shards): pool for pool in pools}
    for pool in pools:
        pool.close()


@pytest.fixture
def warm(_actors, monkeypatch):
    """A new `ShardedReplay` of 2 or 3 shards takes over the processes of the one before."""
    monkeypatch.setattr(Roster, "started", functools.partial(_take_over, _actors))
    monkeypatch.setattr(Roster, "close", lambda _: None)


def _take_over(pools, recipe, count, _):
    keeper = pools[count]._roster.keeper
    seats = [Seat(actor, life) for life, actor in enumerate(pools[count].shards)]
    calls = [actor.__ray_call__.remote(_host, recipe, life) for actor, life in seats]
    ray.get([*calls, keeper.__ray_call__.remote(_seat, recipe, seats)])
    return Roster(keeper, seats)


cloudpickle.register_pickle_by_value(sys.modules[__name__])
