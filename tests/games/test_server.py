import pickle
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rllib_mabuffers import GameReplay, RemoteGameReplay, load
from rllib_mabuffers.games.grpc import protocol, wire
from rllib_mabuffers.games.grpc.endpoint import Endpoint
from rllib_mabuffers.games.grpc.protocol import messages
from tests.helpers import assert_same

from .helpers import ARGUMENTS, OPTIONS, assert_same_games, make_game, server_process, wait_until

ONE_TWO = "080112041202080222080000803f00000040"
Code = grpc.StatusCode


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code(), caught.value.details()


def history(*args, **changes):
    return wire.encode_game(make_game(*args, **changes), None)


@pytest.mark.filterwarnings("ignore:A move's policy sums to 3")
def test_every_call_against_fixed_bytes(serve):
    channel = serve({"unroll_steps": 1, "discount": 0.5}).channel

    def call(arity, name, request):
        method = getattr(channel, arity)(f"/tensorflow.muprover.ReplayBuffer/{name}")
        return method(request, timeout=60)

    metadata = "3a06" + "0a016b" + "1201ff"
    moves = "12020000" + "1a0101" + "220400000040" + "2a040000803f"
    game = bytes.fromhex(f"0a12{ONE_TWO}" * 2 + moves + f"3212{ONE_TWO}" + metadata)
    assert call("unary_unary", "SaveHistory", game).hex() == "0801"
    expected = (
        "0a16" "0801" "12081202080112020802" "22080000803f00000040"
        "1212" "0803" "12081202080112020801" "220401000000"
        "1a16" "0801" "120c120208011202080112020801" "220400000040"
        "221a" "0801" "120c120208011202080212020801" "22080000004000000000"
        "2a22" "0801" "120c120208011202080212020802" "22100000803f000000400000003f0000003f"
    )  # fmt: skip
    assert call("unary_unary", "SampleOneBatch", b"\x08\x01").hex().startswith(expected)
    batches = call("unary_stream", "SampleBatch", b"\x08\x01")
    assert all(next(batches).hex().startswith(expected) for _ in range(3))
    batches.cancel()
    assert call("stream_unary", "SaveMultipleHistory", iter([game, game])).hex() == "0802"
    assert call("unary_unary", "NumGames", b"").hex() == "0803"
    entry = b"\x0a\x24\x0a\x1dReplay Buffer/Games in buffer\x15" + struct.pack("<f", 3)
    assert entry in call("unary_unary", "Stats", b"")
    assert b"Agents/other: games played" in call("unary_unary", "Stats", b"\x08\x01")
    update = bytes.fromhex(f"0a0c080912041202080252020001 1212{ONE_TWO}")
    assert call("unary_unary", "UpdatePriorities", update) == b""
    backup = [game + b"\x4a\x08" + struct.pack("<d", p) for p in (1 + 1e-6, 2 + 1e-6, 1)]
    assert list(call("unary_stream", "BackupBuffer", b"")) == backup
    assert next(call("unary_stream", "Snapshot", b""))[:8].count(b"PK\3\4") == 1
    assert refusal(lambda: call("unary_unary", "SaveHistory", b"\xff"))[0] == Code.INVALID_ARGUMENT


@pytest.mark.parametrize("support", [None, (-2, 2, 5)])
def test_the_client_agrees_with_a_local_buffer(serve, support, tmp_path):
    options = {"alpha": 0.6, "value_support": support, "reward_support": support}
    remote, local = serve(options), GameReplay(**OPTIONS | options)
    for seed in range(25):
        for replay in (remote, local):
            replay.save_game(make_game(5, seed), [1, 2, 3, 4, 5] if seed % 2 else None)
        assert_same(remote.sample(8), batch := local.sample(8))
        for replay in (remote, local):
            replay.update_priorities(batch["batch_indexes"], np.arange(8) / 3)
    assert local._backend.sample_bytes() * 8 == sum(values.nbytes for values in batch.values())
    assert remote.stats(True) == pytest.approx(local.stats(True))
    assert_same(remote.priorities(), local.priorities())
    assert_same_games(remote.games(), local.games())
    remote.save(tmp_path / "copy")
    assert load(tmp_path / "copy").get_state() == local.get_state()
    with pickle.loads(pickle.dumps(remote)) as copy:
        assert copy.num_games() == 20
    with pytest.raises(ValueError, match="errors must be finite"):
        remote.update_priorities([120], [np.nan])


def test_a_backup_streamed_into_a_new_server_reproduces_the_games(serve):
    old, new = serve(), serve()
    games = [make_game(n, n, metadata={"agent_id": pickle.dumps("x")}) for n in range(1, 12)]
    for game in games:
        old.save_game(game, np.arange(len(game)) + 0.1)
    assert new.rpc.SaveMultipleHistory(old.rpc.BackupBuffer(messages.Empty())).num_games == 11
    assert_same_games(new.games(), games)
    assert_same(new.priorities(), old.priorities())
    assert new.stats(True)["Agents/x: games played"] == 11


def test_concurrent_writers_and_readers(serve):
    client = serve({"alpha": 1})

    def write(writer):
        for n in range(1, 16):
            game = make_game(n, observations=np.full((n + 1, 1), n), rewards=np.full(n, n))
            client.rpc.SaveMultipleHistory(iter([wire.encode_game(game, None)]))
            client.save_game(game)

    def read(reader):
        stream = client.rpc.SampleBatch(messages.MiniBatchRequest(batch_size=512), timeout=120)
        for _ in range(10):
            for batch in (wire.decode_batch(next(stream)), client.sample(16)):
                assert (batch["observations"][:, 0] == batch["target_rewards"][:, 0]).all()
                client.update_priorities(batch["batch_indexes"], batch["weights"])
            assert all((game.rewards == len(game)).all() for game in client.games())
            assert client.stats()["Replay Buffer/Games in buffer"] <= client.num_games() <= 20
        stream.cancel()

    with ThreadPoolExecutor(6) as pool:
        for job in [pool.submit(work, i) for work in (read, write) for i in range(3)]:
            job.result()
    assert client.stats()["Replay Buffer/Total number of games"] == 90


@pytest.mark.parametrize(
    "field", ["observations", "to_plays", "rewards", "root_values", "policies"]
)
def test_a_malformed_game_is_named_and_not_stored(serve, field):
    client, bad = serve(), history()
    getattr(bad, field).pop()
    code, details = refusal(lambda: client.rpc.SaveHistory(bad))
    assert (code, details.split()[0], client.num_games()) == (Code.INVALID_ARGUMENT, field, 0)
    code, details = refusal(lambda: client.rpc.SaveMultipleHistory(iter([history(), bad])))
    assert (code, details.split()[0], client.num_games()) == (Code.INVALID_ARGUMENT, field, 1)


def test_limits(serve):
    client = serve(max_message_bytes=10_000, max_batch_size=500)
    with pytest.raises(ValueError, match="over the limit 500"):
        client.sample(501)
    with pytest.raises(ValueError, match="larger than max"):
        client.save_game(make_game(shape=(1000,)))
    padded = history()
    padded.observations[0].tensor_shape.dim[0].size = 2**40
    code, details = refusal(lambda: client.rpc.SaveHistory(padded))
    assert (code, details.split()[0]) == (Code.RESOURCE_EXHAUSTED, "observations")
    client.save_game(make_game())
    with pytest.raises(ValueError, match="over 10,000"):
        client.sample(500)
    empty = messages.MiniBatchRequest()
    assert refusal(lambda: next(client.rpc.SampleBatch(empty)))[0] == Code.INVALID_ARGUMENT


def test_sampling_waits_for_games(serve):
    client = serve()
    stream = client.rpc.SampleBatch(messages.MiniBatchRequest(batch_size=2), timeout=60)
    with RemoteGameReplay(client.address, timeout=0.2) as hasty, pytest.raises(TimeoutError):
        hasty.sample(2)
    client.save_game(make_game())
    assert wire.decode_batch(next(stream))["actions"].shape == (2, 3)
    stream.cancel()


def test_stalled_readers_stop_being_served_and_block_nobody(serve):
    client = serve(max_streams=40)  # More than there are threads.
    client.save_game(make_game(shape=(4096,)))
    request = messages.MiniBatchRequest(batch_size=64)  # 1 MB.
    streams = [client.rpc.SampleBatch(request) for _ in range(40)]
    for stream in streams:
        next(stream)

    def batches():
        return client.stats()["Replay Buffer/Average number of batches per history"] / 64

    def settled():
        before = batches()
        time.sleep(0.3)
        return batches() == before

    wait_until(settled)
    assert batches() < 40 * 20
    client.save_game(make_game(shape=(4096,)))
    assert refusal(lambda: next(client.rpc.SampleBatch(request)))[0] == Code.RESOURCE_EXHAUSTED
    for stream in streams:
        stream.cancel()
    assert len(client.games()) == 2


def test_a_repeated_save_is_stored_once(serve):
    client = serve()
    for save_id in "aab":
        client.rpc.SaveHistory(history(), metadata=[(protocol.SAVE_ID, save_id)])
    assert client.num_games() == 2


def test_every_call_needs_the_token_but_health(serve):
    client = serve(token="sesame")
    for name, (arity, request, _) in protocol.CALLS.items():
        sent = iter([request()]) if arity.startswith("stream") else request()
        call = getattr(client.rpc, name)
        assert refusal(lambda call=call, sent=sent: next(call(sent)))[0] == Code.UNAUTHENTICATED
    with RemoteGameReplay(client.address, token="wrong") as wrong, pytest.raises(PermissionError):
        wrong.num_games()
    with RemoteGameReplay(client.address, token="sesame") as right:
        assert right.num_games() == 0
    for service in ("", protocol.SERVICE):
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(client.channel).Check(request)
        assert answer.status == answer.SERVING


def test_other_addresses_need_a_token_or_the_opt_out():
    with pytest.raises(ValueError, match="--token"):
        Endpoint("0.0.0.0")
    assert Endpoint("0.0.0.0", token="t").address(1) == "0.0.0.0:1"
    assert Endpoint("::", allow_unauthenticated=True).address(1) == "[::]:1"


def test_tls(serve, certify):
    key, certificate = certify()
    plain = serve(tls=(key, certificate))
    with RemoteGameReplay(plain.address, tls=certificate) as secure:
        assert secure.num_games() == 0
    assert refusal(lambda: plain.rpc.NumGames(messages.Empty()))[0] == Code.UNAVAILABLE


def test_snapshots_carry_games_over_a_restart_and_the_client_reconnects(tmp_path):
    path, games = tmp_path / "games", [make_game(seed=seed) for seed in range(2)]
    arguments = [*ARGUMENTS, f"--snapshot={path}"]
    with server_process(*arguments) as (first, address), RemoteGameReplay(address) as client:
        client.save_game(games[0])
        first.terminate()
        assert first.wait(60) == 0
        again = [*arguments, f"--port={address.split(':')[1]}", "--snapshot-seconds=0.1"]
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(client.save_game, games[1])
            with server_process(*again):
                saving.result()
                assert_same_games(client.games(), games)
                wait_until(lambda: load(path).num_games() == 2)


def test_the_server_outlives_a_failed_snapshot_and_tries_again(tmp_path):
    def mount(target):
        (tmp_path / "link").symlink_to(target)
        (tmp_path / "link").replace(path.parent)

    path = tmp_path / "mount" / "games"
    mount(tmp_path)
    arguments = [*ARGUMENTS, f"--snapshot={path}", "--snapshot-seconds=0.1"]
    with (
        server_process(*arguments, stderr=subprocess.PIPE) as (process, address),
        RemoteGameReplay(address) as client,
    ):
        mount(__file__)  # Not a directory.
        assert any("will try again" in line for line in process.stderr)
        client.save_game(make_game())
        mount(tmp_path)
        wait_until(lambda: path.exists() and load(path).num_games() == 1)


ONE_SAVE_FAILS = """
import itertools, runpy
from rllib_mabuffers import GameReplay

def save(replay, path):
    if next(saves) == 1:  # Save 0 is made at the start, to check the path.
        raise RuntimeError("can't start new thread")
    real_save(replay, path)

saves, real_save, GameReplay.save = itertools.count(), GameReplay.save, save
runpy.run_module("rllib_mabuffers", run_name="__main__")
"""


def test_the_server_outlives_any_error_in_a_snapshot(tmp_path):
    path, program = tmp_path / "games", ["-c", ONE_SAVE_FAILS]
    arguments = [*ARGUMENTS, f"--snapshot={path}", "--snapshot-seconds=0.1"]
    with (
        server_process(*arguments, stderr=subprocess.PIPE, program=program) as (process, address),
        RemoteGameReplay(address) as client,
    ):
        assert any("will try again" in line for line in process.stderr)
        assert any("RuntimeError: can't start new thread" in line for line in process.stderr)
        client.save_game(make_game())
        wait_until(lambda: path.exists() and load(path).num_games() == 1)


def test_without_grpc_the_command_names_the_extra():
    script = (
        "import runpy, sys; sys.modules['grpc'] = None;"
        "runpy.run_module('rllib_mabuffers', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "serve", *ARGUMENTS, "--port=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "install the grpc extra" in done.stderr
