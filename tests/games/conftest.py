import asyncio
import contextlib
import shutil
import subprocess
import threading

import grpc
import pytest

from rllib_mabuffers import GameReplay, RemoteGameReplay
from rllib_mabuffers.games.grpc import protocol
from rllib_mabuffers.games.grpc.endpoint import Endpoint
from rllib_mabuffers.games.grpc.server import listening

from .helpers import OPTIONS


@pytest.fixture(scope="module")
def run():
    """Runs a coroutine on an event loop in another thread."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(120)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def serve(run):
    """Starts a server, and gives its client with `replay`, `channel` and `rpc` attached."""
    with contextlib.ExitStack() as stack:

        def start(options=(), **endpoint):
            replay = GameReplay(**OPTIONS | dict(options))
            server = listening(replay, Endpoint(**endpoint))
            address = run(server.__aenter__())
            stack.callback(lambda: run(server.__aexit__(None, None, None)))
            client = stack.enter_context(RemoteGameReplay(address))
            # By default a reader's receive window grows by an amount that depends on timing.
            channel = grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)])
            client.channel = stack.enter_context(channel)
            client.replay, client.rpc = replay, protocol.stub(client.channel)
            return client

        yield start


@pytest.fixture(params=["local", "socket"])
def new_replay(request):
    """Makes a buffer, and gives it or its server's client. Either has the buffer as `replay`."""

    def make(**options):
        if request.param == "socket":
            return request.getfixturevalue("serve")(options)
        replay = GameReplay(**OPTIONS | options)
        replay.replay = replay
        return replay

    return make


@pytest.fixture
def certify(tmp_path):
    """Writes the files `key` and `cert` for a subject, and gives their contents."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")

    def make(subject="IP:127.0.0.1"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key "
            f"-out cert -subj /CN=test -addext subjectAltName={subject}"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return tuple((tmp_path / name).read_bytes() for name in ("key", "cert"))

    return make
