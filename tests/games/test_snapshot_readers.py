import math
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from rllib_mabuffers import load
from rllib_mabuffers.games.grpc import protocol, service
from rllib_mabuffers.games.grpc.protocol import messages

from .helpers import make_game, wait_until


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Gives a function that counts the server's temporary copies."""
    (home := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    return lambda: len(list(home.iterdir()))


def test_stalled_readers_hold_two_copies_and_make_way(serve, copies, monkeypatch, tmp_path):
    client, counts, asked = serve(), [], []
    client.save_game(make_game(shape=(200_000,)))
    save, fresh = client.replay.save, service._Copies.fresh
    monkeypatch.setattr(client.replay, "save", lambda path: (counts.append(copies()), save(path)))
    monkeypatch.setattr(service._Copies, "fresh", lambda self: asked.append(1) or fresh(self))
    monkeypatch.setattr(service, "_STALLED_SECONDS", math.inf)
    # Without the probe, gRPC does not widen its window and read ahead for a stalled reader.
    with grpc.insecure_channel(client.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        streams = []
        for number in range(10):
            streams.append(protocol.stub(channel).Snapshot(messages.Empty()))
            if number < 2:
                next(streams[-1])
        client.save_game(make_game(shape=(200_000,)))
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(client.save, tmp_path / "copy")
            wait_until(lambda: len(asked) == 11)
            assert copies() == 2
            monkeypatch.setattr(service, "_STALLED_SECONDS", 0.0)
            saving.result()
        assert load(tmp_path / "copy").num_games() == 2
        assert counts == [1, 2, 2]  # The nine that waited share one copy.
        assert b"".join(c.content for c in streams[5]) == (tmp_path / "copy").read_bytes()
        with pytest.raises(grpc.RpcError, match="stalled") as caught:
            list(streams[0])
        assert protocol.BUSY in dict(caught.value.trailing_metadata())
    wait_until(lambda: copies() == 0)


def test_readers_that_leave_while_a_copy_is_written_leave_nothing(serve, copies, monkeypatch):
    client, counts, go_on = serve(), [], threading.Event()
    save = client.replay.save

    def slow_save(path):
        counts.append(copies())
        go_on.wait(60)
        save(path)

    monkeypatch.setattr(client.replay, "save", slow_save)
    for _ in range(5):
        stream = client.rpc.Snapshot(messages.Empty())
        wait_until(lambda: counts)
        stream.cancel()
        client.rpc.NumGames(messages.Empty())
    assert counts == [1]
    go_on.set()
    assert list(client.rpc.Snapshot(messages.Empty()))
    wait_until(lambda: copies() == 0)
