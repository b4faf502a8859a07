"""Games and batches as messages, and back."""

import json
from typing import Any

import numpy as np

from ...core import Array, Data
from ..game import Game
from . import tensors
from .endpoint import LARGEST_MESSAGE
from .protocol import messages

_SERIES = {
    "to_plays": np.int32,
    "actions": np.int32,
    "rewards": np.float32,
    "root_values": np.float32,
}
_BINNED = ("target_rewards", "target_values")
_BATCH_FIELDS = {
    name: "batch_" + name.removeprefix("batch_")
    for name in (
        "observations", "actions", *_BINNED, "target_policies",
        "policy_mask", "value_mask", "weights", "batch_indexes",
    )
}  # fmt: skip


def encode_game(game: Game, priorities: Array | None) -> Any:
    """The GameHistory of a checked game."""
    history = messages.GameHistory(
        **{name: getattr(game, name).tolist() for name in _SERIES},
        metadata={key: _metadata_bytes(key, value) for key, value in game.metadata.items()},
        truncated=game.truncated,
        priorities=None if priorities is None else priorities.tolist(),
    )
    tensors.encode_rows("observations", game.observations, history.observations)
    tensors.encode_rows("policies", game.policies, history.policies)
    return history


def _metadata_bytes(key: str, value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        text = value if isinstance(value, str) else json.dumps(value, default=lambda v: v.tolist())
        return text.encode()
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"metadata {key!r} must be bytes, text or JSON to go over gRPC") from None


def decode_game(history: Any, limit: int = LARGEST_MESSAGE) -> tuple[Game, Array | None]:
    """The game in a GameHistory, not yet checked, and its priorities."""
    series = {name: np.fromiter(getattr(history, name), kind) for name, kind in _SERIES.items()}
    game = Game(
        tensors.decode_rows("observations", history.observations, limit),
        series["actions"],
        series["rewards"],
        series["root_values"],
        tensors.decode_rows("policies", history.policies, limit),
        series["to_plays"] if history.to_plays else None,
        dict(sorted(history.metadata.items())),
        history.truncated,
    )
    return game, np.fromiter(history.priorities, np.float64) if history.priorities else None


def encode_refresh(game_id: int, results: Data) -> Any:
    """The GameRefresh of a game's checked search results."""
    request = messages.GameRefresh(id=game_id)
    for name, values in results.items():
        tensors.encode(name, values, getattr(request, name))
    return request


def decode_refresh(request: Any, limit: int) -> Data:
    """The search results that a GameRefresh has, not yet checked."""
    given = (name for name in ("root_values", "policies") if request.HasField(name))
    return {name: tensors.decode(name, getattr(request, name), limit) for name in given}


def encode_batch(batch: Data) -> Any:
    """The MiniBatchResponse of a sample."""
    response = messages.MiniBatchResponse()
    for name, field in _BATCH_FIELDS.items():
        values = np.atleast_3d(batch[name]) if name in _BINNED else batch[name]
        tensors.encode(name, values, getattr(response, field))
    return response


def decode_batch(response: Any) -> Data:
    """The sample in a MiniBatchResponse."""
    batch = {}
    for name, field in _BATCH_FIELDS.items():
        values = tensors.decode(field, getattr(response, field), LARGEST_MESSAGE)
        batch[name] = values[..., 0] if name in _BINNED and values.shape[-1] == 1 else values
    return batch
