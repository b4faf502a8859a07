import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from rllib_mabuffers.games.grpc import protocol, tensors
from tests.helpers import assert_same

Tensor = protocol.messages.Tensor
ONE_TWO = bytes.fromhex("080112041202080222080000803f00000040")
DTYPES = {
    1: "f4",
    2: "f8",
    3: "i4",
    4: "u1",
    5: "i2",
    6: "i1",
    9: "i8",
    10: "?",
    17: "u2",
    19: "f2",
    22: "u4",
    23: "u8",
}


def tensor(dtype, shape, **fields):
    return Tensor(dtype=dtype, tensor_shape={"dim": [{"size": n} for n in shape]}, **fields)


def test_fixed_bytes():
    tensors.encode("x", np.float32([1, 2]), message := Tensor())
    assert message.SerializeToString() == ONE_TWO
    assert_same(tensors.decode("x", Tensor.FromString(ONE_TWO), 8), np.float32([1, 2]))


@pytest.mark.parametrize(
    ("code", "values", "expected"),
    [
        (1, "2a040000803f", [1, 1, 1]),
        (1, "", [0, 0, 0]),
        (2, "3208000000000000f03f", [1, 1, 1]),
        *[(code, "3a020107", [1, 7, 7]) for code in (3, 4, 5, 6, 17)],
        (9, "520105", [5, 5, 5]),
        (10, "5a020001", [0, 1, 1]),
        (19, "6a028078", [1, 1, 1]),
        (22, "82010105", [5, 5, 5]),
        (23, "8a010105", [5, 5, 5]),
    ],
)
def test_typed_lists_are_padded(code, values, expected):
    message = Tensor.FromString(bytes.fromhex(f"08{code:02x}120412020803{values}"))
    assert_same(tensors.decode("x", message, 99), np.array(expected, DTYPES[code]))


@pytest.mark.parametrize(
    "values", [{"tensor_content": bytes.fromhex("803f20c020c0")}, {"half_val": [0x3F80, 0xC020]}]
)
def test_bfloat16_is_read_as_float32(values):
    assert_same(tensors.decode("x", tensor(14, [3], **values), 12), np.float32([1, -2.5, -2.5]))


@given(st.sampled_from(list(DTYPES)), st.data())
def test_round_trip(code, data):
    array = data.draw(npst.arrays(DTYPES[code], npst.array_shapes(min_dims=0, min_side=0)))
    tensors.encode("x", array, message := Tensor())
    assert message.dtype == code
    assert_same(tensors.decode("x", message, 10**6), array)


@pytest.mark.parametrize(
    "message",
    [
        tensor(7, [1]),
        tensor(1, [-1]),
        tensor(1, [1] * 40),
        tensor(1, [2**40], float_val=[1]),
        tensor(1, [0, 2**62, 2**62]),
        tensor(1, [2], tensor_content=b"123"),
        tensor(1, [1], float_val=[1, 2]),
        tensor(1, [1], int_val=[1]),
        tensor(4, [1], int_val=[256]),
        tensor(19, [1], half_val=[-1]),
        tensor(14, [1], half_val=[2**16]),
        tensor(14, [1], float_val=[1]),
        tensor(14, [1], tensor_content=b"1234"),
    ],
)
def test_bad_tensors_are_refused_by_name(message):
    with pytest.raises(ValueError, match=r"^field "):
        tensors.decode("field", message, 1000)


INTS = st.lists(st.integers(-(2**31), 2**31 - 1), max_size=4)
BUILT = st.builds(
    tensor,
    st.sampled_from([0, 7, 14, *DTYPES]),
    st.lists(st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1), max_size=3),
    tensor_content=st.just(b"") | st.binary(max_size=8),
    int_val=INTS,
    half_val=INTS,
    float_val=st.lists(st.floats(width=32), max_size=3),
).map(Tensor.SerializeToString)
MUTATED = st.builds(
    lambda at, junk: ONE_TWO[:at] + junk + ONE_TWO[at + 1 :],
    st.integers(0, 18),
    st.binary(max_size=3),
)


@settings(max_examples=500)
@given(BUILT | MUTATED)
def test_any_input_is_decoded_within_the_limit_or_refused(raw):
    try:
        message = Tensor.FromString(raw)
        outcome = tensors.decode("field", message, 1000)
    except (DecodeError, ValueError) as error:
        outcome = error
    if isinstance(outcome, np.ndarray):
        assert outcome.nbytes <= 1000
        assert outcome.shape == tuple(dim.size for dim in message.tensor_shape.dim)
    else:
        assert isinstance(outcome, DecodeError) or str(outcome).startswith("field ")


def test_descriptors_match_the_proto_and_stay_private(tmp_path):
    home = Path(protocol.__file__).parents[1]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{home}", "replay_buffer.proto"]
    subprocess.run([*command, f"--descriptor_set_out={tmp_path / 'out'}"], check=True)
    assert (tmp_path / "out").read_bytes() == (home / "replay_buffer.binpb").read_bytes()
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("tensorflow.muprover.GameHistory")
