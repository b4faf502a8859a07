"""What a client that was generated from the .proto file sends and receives."""

import grpc
import numpy as np
import pytest

from rllib_mabuffers.games.grpc import protocol, wire
from rllib_mabuffers.games.grpc.protocol import messages
from tests.helpers import assert_same

from .helpers import make_game
from .test_tensors import tensor


@pytest.mark.parametrize(
    ("code", "listed", "content", "expected"),
    [
        (22, {"uint32_val": [2**32 - 1]}, b"\xff" * 4, np.uint32(2**32 - 1)),
        (23, {"uint64_val": [2**64 - 1]}, b"\xff" * 8, np.uint64(2**64 - 1)),
        (14, {"half_val": [0xC020]}, b"\x20\xc0", np.float32(-2.5)),
    ],
)
def test_uint32_uint64_and_bfloat16_are_decoded(serve, code, listed, content, expected):
    client = serve()
    history = messages.GameHistory(
        observations=[tensor(code, [1], **listed), tensor(code, [1], tensor_content=content)],
        actions=[0],
        rewards=[0],
        root_values=[0],
        policies=[tensor(14, [2], half_val=[0x3F00])],
    )
    client.rpc.SaveHistory(history)
    (game,) = client.games()
    assert_same(game.observations, np.full((2, 1), expected))
    assert game.policies.tolist() == [[0.5, 0.5]]


def test_ids_that_bfloat16_has_rounded_are_refused(serve):
    client, errors = serve(), tensor(14, [1], half_val=[0x4040])
    client.save_game(make_game(300))
    one, rounded = (tensor(14, [1], half_val=[bits]) for bits in (0x3F80, 0x4380))
    client.rpc.UpdatePriorities(messages.PriorityUpdate(batch_indexes=one, errors=errors))
    with pytest.raises(grpc.RpcError, match="rounded"):
        client.rpc.UpdatePriorities(messages.PriorityUpdate(batch_indexes=rounded, errors=errors))
    assert np.flatnonzero(client.priorities() > 2).tolist() == [1]


def test_a_batch_above_4_mib_needs_a_raised_limit(serve):
    client, request = serve(), messages.MiniBatchRequest(batch_size=1024)
    client.save_game(make_game(1, shape=(1024,)))
    with pytest.raises(grpc.RpcError) as caught:
        protocol.stub(client.channel).SampleOneBatch(request)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    raised = [("grpc.max_receive_message_length", 64 * 2**20)]
    with grpc.insecure_channel(client.address, options=raised) as channel:
        batch = wire.decode_batch(protocol.stub(channel).SampleOneBatch(request))
    assert batch["observations"].nbytes == client.sample(1024)["observations"].nbytes == 4 * 2**20


def test_the_server_checks_reanalyse_requests_itself(serve):
    client = serve(max_message_bytes=10_000)
    client.save_game(make_game(2))
    before, codes = client.replay.get_state(), grpc.StatusCode
    for fields, code in [
        ({"id": -1}, codes.INVALID_ARGUMENT),
        ({"root_values": tensor(1, [2], float_val=[np.nan])}, codes.INVALID_ARGUMENT),
        ({"root_values": tensor(1, [2]), "policies": tensor(7, [2, 3])}, codes.INVALID_ARGUMENT),
        ({"policies": tensor(1, [2, 10**6])}, codes.RESOURCE_EXHAUSTED),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            client.rpc.RefreshGame(messages.GameRefresh(**fields))
        assert caught.value.code() == code
    with pytest.raises(grpc.RpcError, match="num_games must"):
        list(client.rpc.StalestGames(messages.StalestGamesRequest(num_games=-1)))
    assert client.replay.get_state() == before
