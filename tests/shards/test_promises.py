"""What the other buffers are tested for elsewhere, on the actors that these tests share."""

import gc
import threading
import weakref

import pytest

from rllib_mabuffers import ShardedReplay

from ..batches.helpers import P, steps
from ..saving.specimens import SHARDED, SHARDED_EPISODES
from ..saving.test_released import assert_opens, each_fixture
from ..test_settings import assert_no_keyword_is_swallowed
from .helpers import sharded, weight_of

pytestmark = pytest.mark.usefixtures("warm")


@each_fixture("v*/sharded*.zip", "v*/sharded*.state")
def test_released_snapshots_and_states_open(path):
    assert_opens(path)


@pytest.mark.parametrize("specimen", [SHARDED, SHARDED_EPISODES], ids=lambda own: own.name)
def test_no_unknown_keyword_is_swallowed(specimen, tmp_path):
    assert_no_keyword_is_swallowed(specimen, tmp_path)


@pytest.mark.parametrize("specimen", [SHARDED, SHARDED_EPISODES], ids=lambda own: own.name)
def test_the_actors_are_let_go_with_the_last_reference(specimen):
    gc.disable()
    try:
        client = weakref.ref(specimen.used()._backend.client)
        assert client() is None
    finally:
        gc.enable()


def test_a_mix_in_buffers_shards_take_priorities():
    replay = sharded(type="MultiAgentMixInReplayBuffer", replay_ratio=1)
    replay.add(steps([1, 2]))
    rows = replay.sample(99)[P]
    replay.update_priorities({P: (rows["batch_indexes"], rows["obs"])})
    assert weight_of(replay) == {1: 1, 2: 0.5}


def test_an_info_that_cannot_be_sent_is_left_out():
    replay = ShardedReplay({}, 2)
    with pytest.warns(UserWarning, match=r"\['sim'\]"):
        replay.add(steps([1], infos=[{"sim": threading.Lock(), "n": 1}]))
    assert replay.sample(1)[P]["infos"].tolist() == [{"n": 1}]
