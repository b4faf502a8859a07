import errno
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rllib_mabuffers import GameReplay, RemoteGameReplay, load
from rllib_mabuffers.games.grpc import client as client_module
from rllib_mabuffers.games.grpc.protocol import messages
from tests.helpers import assert_same

from .helpers import OPTIONS, assert_same_games, make_game, wait_until
from .relay import Relay, frame


@pytest.fixture
def relayed(run, serve, monkeypatch):
    """A server's buffer, a relay in front of the server, and a client of the relay."""
    monkeypatch.setattr(client_module, "_LONGEST_PING_SECONDS", 1.0)
    direct = serve()
    run((relay := Relay(direct.address)).start())
    with RemoteGameReplay(relay.address) as client:
        yield direct.replay, relay, client
    run(relay.stop())


@pytest.fixture
def warnings(monkeypatch, caplog):
    """Makes a call warn at its first failure, and gives a function that reads the log."""
    monkeypatch.setattr(client_module, "_WARNING_SECONDS", 0.0)
    return lambda: caplog.text


@pytest.mark.parametrize("fault", ["silence", "close", "reset", "stream reset"])
def test_a_save_whose_answer_is_lost_is_repeated_and_stored_once(relayed, fault):
    replay, relay, client = relayed
    relay.fault, relay.after = fault, replay.num_games
    client.save_game(make_game())
    assert relay.fault is None
    assert_same_games(replay.games(), [make_game()])


def test_streams_that_break_half_way_start_again(relayed, tmp_path):
    replay, relay, client = relayed
    for seed in range(8):
        replay.save_game(make_game(seed=seed, shape=(20_000,)))
    relay.fault, relay.after = "close", iter([False, False, True]).__next__
    assert_same_games(client.games(), replay.games())
    assert relay.fault is None
    relay.fault, relay.after = "reset", iter([False, False, True]).__next__
    client.save(tmp_path / "copy")
    assert relay.fault is None
    assert load(tmp_path / "copy").get_state() == replay.get_state()


def test_the_server_answers_the_pings_of_an_idle_client(serve):
    host, port = serve().address.split(":")
    settings, ping, go_away = 4, 6, 7
    with socket.create_connection((host, port), 60) as link, link.makefile("rb") as answers:
        link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
        for number in range(6):
            link.sendall(frame(ping, payload=number.to_bytes(8)))
            payload = None
            while payload != number.to_bytes(8):
                header = answers.read(9)
                payload = answers.read(int.from_bytes(header[:3]))
                assert header[3] != go_away, payload
            time.sleep(0.3)


def test_a_call_that_times_out_names_the_last_failure():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = RemoteGameReplay(f"127.0.0.1:{closed.getsockname()[1]}", timeout=0.1)

        def names_the_cause():
            with pytest.raises(TimeoutError, match=r"timeout of 0\.1 s") as caught:
                client.num_games()
            return "refused" in str(caught.value) and "tls" not in str(caught.value)

        with client:
            wait_until(names_the_cause)


def test_plain_text_to_a_tls_port_is_named(serve, certify, warnings):
    with RemoteGameReplay(serve(tls=certify()).address, timeout=0.1) as client:

        def names_the_cause():
            with pytest.raises(TimeoutError) as caught:
                client.num_games()
            return "if the server uses TLS" in str(caught.value)

        wait_until(names_the_cause)
    assert "if the server uses TLS" in warnings()


def test_tls_that_can_never_work_is_named_without_waiting(serve, certify):
    right, misnamed = certify(), certify("DNS:other.invalid")
    for served, trusted, cause in [
        (misnamed, misnamed[1], "not for this host name"),
        (right, misnamed[1], "not trusted"),
        (right, True, "not trusted"),
        (None, right[1], "does not use TLS"),
    ]:
        client = RemoteGameReplay(serve(tls=served).address, tls=trusted)
        with client, pytest.raises(ConnectionError, match=cause):
            client.num_games()


@pytest.mark.parametrize("timeout", [1e10, "1e300", None])
def test_a_very_long_timeout_waits(serve, timeout):
    with RemoteGameReplay(serve().address, timeout) as client:
        client.save_game(make_game())
        with pickle.loads(pickle.dumps(client)) as copy:
            assert copy.num_games() == 1


def test_a_call_waits_for_a_free_stream(serve, warnings):
    client = serve(max_streams=1)
    client.save_game(make_game())
    stream = client.rpc.SampleBatch(messages.MiniBatchRequest(batch_size=4096))
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        games = pool.submit(client.games)
        wait_until(lambda: games.done() or "limit of 1 open streams" in warnings())
        stream.cancel()
        assert_same_games(games.result(), [make_game()])


def test_a_failure_of_the_server_is_named_and_not_repeated(serve, monkeypatch, tmp_path):
    client, attempts = serve(), []

    def save(path):
        attempts.append(path)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(client.replay, "save", save)
    with pytest.raises(ConnectionError, match="No space left"):
        client.save(tmp_path / "copy")
    assert [path.parent.exists() for path in attempts] == [False]
    assert not list(tmp_path.iterdir())


def test_the_client_takes_the_dtypes_that_a_local_buffer_takes(serve):
    remote, local = serve(), GameReplay(**OPTIONS)
    kinds = [*np.typecodes["AllInteger"], ">u8", "f4"]
    for number, kind in enumerate(kinds):
        errors = np.array([number, 2], [np.longdouble, object, np.uint64][number % 3])
        for replay in (remote, local):
            replay.save_game(make_game(observations=np.full((7, 2), 2**63 + 1, np.uint64)))
            replay.update_priorities(np.array([number, 5], kind), errors)
    assert_same(remote.priorities(), local.priorities())
    assert_same(remote.sample(4), local.sample(4))
    with pytest.raises(ValueError, match="batch_size"):
        remote.sample(2**31)


@pytest.mark.parametrize(
    ("name", "value"),
    [("address", 50051), ("address", ""), ("token", 1234), ("tls", b""), ("tls", b"cert.pem")],
)
def test_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        RemoteGameReplay(**{"address": "127.0.0.1:0", name: value})
