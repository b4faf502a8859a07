"""A set of shards is a `Store` like any other."""

import pytest

from rllib_mabuffers.core import Query, backend_of

from ..batches.helpers import P, steps
from ..core.contract import HELD, Case, StoreContract
from .helpers import sharded


class TestShards(StoreContract):
    @pytest.fixture
    def case(self, warm):
        replay = sharded(capacity=len(HELD))
        for block in ([1.0], [2.0], HELD[:4], HELD[4:]):
            replay.add(steps(block, rewards=block, weights=block))
        return Case(backend_of(replay).store, Query([P]), P)
