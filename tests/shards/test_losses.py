"""Every way in which Ray reports a lost actor is treated alike."""

import inspect
import time

import numpy as np
import pytest
import ray
from ray import exceptions

from rllib_mabuffers import load
from rllib_mabuffers.shards import sending
from rllib_mabuffers.shards.client import ShardClient
from rllib_mabuffers.shards.failures import Fate, fate_of
from tests.batches.helpers import P
from tests.shards.helpers import ranked, sharded, until, weight_of

DEATHS = ["ActorDiedError", "OutOfMemoryError", "NodeDiedError", "WorkerCrashedError"]
LOST_REPLIES = [
    "ActorUnavailableError", "ObjectLostError", "ObjectReconstructionFailedError",
    "ObjectFetchTimedOutError", "OwnerDiedError",
]  # fmt: skip
ABOUT_THE_REQUEST_OR_THE_CALLER = {
    "ActorAlreadyExistsError", "ActorHandleNotFoundError", "AsyncioActorExit",
    "AuthenticationError", "CrossLanguageError", "GetTimeoutError", "LocalRayletDiedError",
    "ObjectRefStreamEndOfStreamError", "ObjectStoreFullError",
    "OufOfBandObjectRefSerializationException", "OutOfDiskError", "PendingCallsLimitExceeded",
    "PlasmaObjectNotAvailable", "RaySystemError", "RayTaskError", "RpcError", "TaskCancelledError",
    "TaskPlacementGroupRemoved", "TaskUnschedulableError", "UnserializableException",
    "UserCodeException",
}  # fmt: skip


def error_named(name):
    """An instance, made without the constructor, whose arguments differ between releases."""
    kind = getattr(exceptions, name)
    error = kind.__new__(kind)
    error._actor_init_failed = False
    return error


@pytest.fixture
def lose(warm, monkeypatch):
    """`lose(method, name)` makes shard 0's next reply to `method` fail with that error."""
    planned, doomed, send, get = {}, {}, ShardClient.send, ray.get

    def sending(client, method, arguments):
        calls = send(client, method, arguments)
        for call, index in calls.items():
            if index == 0 and method in planned:
                doomed[call] = planned.pop(method)
        return calls

    def getting(call, **options):
        if isinstance(call, ray.ObjectRef) and call in doomed:
            raise error_named(doomed.pop(call))
        return get(call, **options)

    monkeypatch.setattr(ShardClient, "send", sending)
    monkeypatch.setattr(ray, "get", getting)
    return planned.__setitem__


def filled():
    replay = sharded()
    replay.add(ranked(2, 5))
    replay.add(ranked(5, 7))
    return replay


def settled(replay):
    until(lambda: replay.stats()["num_shards_up"] == 2)
    stats = replay.stats()
    return stats["shard_restarts"], stats["lost_items"], stats["num_entries"]


def test_each_of_rays_errors_is_known_to_be_a_loss_or_not():
    for name, kind in inspect.getmembers(exceptions, inspect.isclass):
        if exceptions.RayError in kind.__mro__[1:]:
            no_loss = {base.__name__ for base in kind.__mro__} & ABOUT_THE_REQUEST_OR_THE_CALLER
            assert (fate_of(error_named(name)) is None) == bool(no_loss), name
    failed_start = error_named("ActorDiedError")
    failed_start._actor_init_failed = True
    assert fate_of(failed_start) is Fate.CANNOT_START


@pytest.mark.parametrize("name", DEATHS)
def test_a_dead_shard_is_counted_and_the_others_serve(lose, name):
    replay = filled()
    lose("share", name)
    assert sorted(weight_of(replay)) == [5, 6]
    assert settled(replay) == (1, 3, 2)


@pytest.mark.parametrize("name", LOST_REPLIES)
def test_a_lost_reply_costs_a_shard_only_if_that_is_dead(lose, name):
    replay = filled()
    lose("share", name)
    assert replay.sample(200).count == 200
    assert settled(replay) == (0, 0, 5)
    lose("share", name)
    lose("ping", "ActorDiedError")
    assert replay.sample(200).count == 200
    assert settled(replay) == (1, 3, 2)


@pytest.mark.parametrize("method", ["held_columns", "check_room", "add", "check_update", "update"])
def test_adds_and_updates_go_on_whenever_a_shard_dies(lose, method):
    replay = sharded()
    lose(method, "OutOfMemoryError")
    replay.add(ranked(2, 3))
    settled(replay)
    replay.add(ranked(3, 4))
    replay.add(ranked(4, 5))
    assert len(replay) == 3
    ids = np.unique(replay.sample(200)[P]["batch_indexes"])
    replay.update_priorities({P: (ids, np.ones(3))})
    assert settled(replay)[0] == 1
    assert set(weight_of(replay).values()) == {1}


def entries(replay):
    """The items in each shard."""
    settled(replay)
    shards = [replay.stats()[f"shard_{index}"] for index in range(2)]
    return [shard.get(f"policy_{P}", {"num_entries": 0})["num_entries"] for shard in shards]


@pytest.mark.parametrize("name", LOST_REPLIES)
def test_a_batch_whose_reply_is_lost_is_stored_once(lose, name):
    replay = sharded()
    lose("add", name)
    replay.add(ranked(2, 5))
    replay.add(ranked(5, 7))
    replay.add(ranked(7, 8))
    assert (entries(replay), replay.num_added) == ([4, 2], 6)


def test_the_pieces_of_a_long_batch_are_stored_once(lose):
    replay = sharded(capacity=8)
    lose("add", "ActorUnavailableError")
    replay.add(ranked(2, 12))
    assert (entries(replay), replay.num_added) == ([4, 4], 10)


def test_a_batch_goes_to_the_next_shard_if_the_silent_one_is_dead(lose):
    replay = sharded()
    lose("add", "ActorUnavailableError")
    lose("ping", "ActorDiedError")
    replay.add(ranked(2, 5))
    assert entries(replay) == [0, 3]


def test_a_refusal_whose_reply_is_lost_is_raised(lose, monkeypatch):
    monkeypatch.setattr(sending, "_PATIENCE_S", 120)
    replay = sharded()
    lose("add", "ActorUnavailableError")
    with pytest.raises(ValueError, match="weight"):
        replay.add(ranked(2, 5), weight=-1)
    assert entries(replay) == [0, 0]


@pytest.mark.parametrize("arrived", [False, True])
@pytest.mark.parametrize("saves", [False, True])
def test_adds_go_on_while_a_shard_is_out_of_reach(lose, monkeypatch, tmp_path, arrived, saves):
    """The first `add` may or may not have arrived. After it, shard 0 answers nothing until `go`."""
    replay, send, go, cut = sharded(), ShardClient.send, tmp_path / "go", []

    def stall(_):
        while not go.exists():
            time.sleep(0.01)

    def cutting_off(client, method, arguments):
        if method != "add" or cut:
            return send(client, method, arguments)
        cut.append(True)
        method, arguments = (method, arguments) if arrived else ("status", {0: ()})
        lose(method, "ActorUnavailableError")
        calls = send(client, method, arguments)
        client.handles[0].actor.__ray_call__.remote(stall)
        return calls

    monkeypatch.setattr(ShardClient, "send", cutting_off)
    monkeypatch.setattr(sending, "_PATIENCE_S", 0.1)
    first = ranked(2, 5)
    try:
        for batch in (first, ranked(5, 6), ranked(6, 7)):
            replay.add(batch)
        first["obs"][:] = 0
        assert sorted(weight_of(replay)) == [5, 6]
    finally:
        go.touch()
    if saves:
        replay.set_state(replay.get_state())
    assert entries(replay) == [3, 2]
    assert sorted(weight_of(replay)) == [2, 3, 4, 5, 6]


def test_an_error_that_is_no_loss_is_raised(lose):
    replay = filled()
    lose("status", "OutOfDiskError")
    with pytest.raises(exceptions.OutOfDiskError):
        replay.sample(1)
    assert settled(replay) == (0, 0, 5)


@pytest.mark.parametrize("name", ["OutOfMemoryError", "ActorUnavailableError", "OwnerDiedError"])
def test_a_lost_keeper_is_asked_again(warm, monkeypatch, name):
    replay, get, errors = filled(), ray.get, [error_named(name)]

    def getting(call):
        if errors:
            raise errors.pop()
        return get(call)

    monkeypatch.setattr(ray, "get", getting)
    assert replay._backend.client.ask_supervisor("losses") == []


@pytest.mark.parametrize(
    "method", ["start_loading", "transfer", "held_columns", "check_staged_room", "adopt"]
)
def test_loading_never_returns_with_rows_missing(lose, method, tmp_path):
    replay = filled()
    state = replay.get_state()
    replay.save(tmp_path / "replay")
    lose(method, "ActorDiedError")
    outcome = "load it again" if method == "adopt" else "as they were"
    with pytest.raises(ConnectionError, match=f"shard 0 was lost.*{outcome}"):
        replay.set_state(state)
    replay.set_state(state)
    assert sorted(weight_of(replay)) == [2, 3, 4, 5, 6]
    lose(method, "ObjectLostError")
    with pytest.raises(ConnectionError, match="shard 0 was lost"):
        load(tmp_path / "replay")


@pytest.mark.parametrize("method", ["start_saving", "transfer"])
def test_saving_never_returns_with_rows_missing(lose, method, tmp_path):
    replay = filled()
    lose(method, "NodeDiedError")
    with pytest.raises(ConnectionError, match="nothing was saved"):
        replay.save(tmp_path / "replay")
    assert not list(tmp_path.iterdir())
