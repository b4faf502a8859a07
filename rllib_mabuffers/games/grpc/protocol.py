"""The service's messages and calls, from the descriptors that protoc made of the .proto file.

They live in a pool of their own, so a process may also import TensorFlow, or code generated
from another copy of this service, and any release of protobuf will do.
"""

from importlib import resources
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "tensorflow.muprover.ReplayBuffer"
SAVE_ID = "save-id"
"""A header by which the server knows a repeat of a SaveHistory call."""
BUSY = "busy"
"""A trailer on a RESOURCE_EXHAUSTED answer, which says that the same call may succeed later."""

_descriptors = (
    resources.files(__name__.rsplit(".", 2)[0]).joinpath("replay_buffer.binpb").read_bytes()
)
(_file,) = descriptor_pb2.FileDescriptorSet.FromString(_descriptors).file
_pool = descriptor_pool.DescriptorPool()
_types = _pool.AddSerializedFile(_file.SerializeToString()).message_types_by_name

messages = SimpleNamespace(
    **{name: message_factory.GetMessageClass(kind) for name, kind in _types.items()}
)


def _signature(method: Any) -> tuple[str, Any, Any]:
    streams = method.client_streaming, method.server_streaming
    arity = "_".join("stream" if stream else "unary" for stream in streams)
    names = method.input_type, method.output_type
    request, response = (getattr(messages, name.rpartition(".")[2]) for name in names)
    return arity, request, response


CALLS = {method.name: _signature(method) for method in _file.service[0].method}
"""Each call's arity, such as ``unary_stream``, and its request and response classes."""


def stub(channel: Any) -> Any:
    """The calls of the service on a gRPC channel, by name."""
    calls = {
        name: getattr(channel, arity)(
            f"/{SERVICE}/{name}", request.SerializeToString, response.FromString
        )
        for name, (arity, request, response) in CALLS.items()
    }
    return SimpleNamespace(**calls)
