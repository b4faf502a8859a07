"""A set of shards is a `Store` like any other."""

import pytest

from rllib_mabuffers.core import Query, backend_of

from ..batches.helpers import P, steps
from ..core.contract import HELD, Case, StoreContract
from ..core.test_stores import JOINT
from ..episodes.helpers import chunk
from .helpers import sharded, sharded_episodes


class TestShards(StoreContract):
    @pytest.fixture
    def case(self, warm):
        replay = sharded(capacity=len(HELD))
        for block in ([1.0], [2.0], HELD[:4], HELD[4:]):
            replay.add(steps(block, rewards=block, weights=block))
        return Case(backend_of(replay).store, Query([P]), P)


class TestShardsOfEpisodes(StoreContract):
    @pytest.fixture(params=[Query(), Query([P], layout="rows"), JOINT], ids=lambda q: q.layout)
    def case(self, warm, request):
        mode = "independent" if request.param.layout == "rows" else "synchronized"
        replay = sharded_episodes(capacity=len(HELD), replay_mode=mode)
        for value in range(1, 11):  # The id picks the shard.
            replay.add(chunk(0, 1, value, base=value, end="terminated"), weight=value)
        return Case(backend_of(replay).store, request.param, P)
