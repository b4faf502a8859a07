"""Lets replay do the work of RLlib's frame-stacking learner connector.

That connector stacks a sampled episode's observations, but not its next observations, and the
frames that an n-step transition skips are not in the episode at all.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.connectors.common.frame_stacking import FrameStacking


class StackedByReplay(FrameStacking):
    """Stands in for the connector. It keeps `num_frames`, and leaves the batch as it is."""

    def __call__(self, *, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        return batch


def leave_stacking_to_replay(pipeline: Any) -> None:
    for index, piece in enumerate(pipeline.connectors):
        if type(piece) is FrameStacking:
            pipeline.connectors[index] = StackedByReplay(
                num_frames=piece.num_frames, multi_agent=piece._multi_agent
            )


def frames_stacked_by(pipeline: Any) -> int:
    """How many frames a connector pipeline stacks: 1 if it does no stacking."""
    pieces = (piece for piece in pipeline.connectors if isinstance(piece, FrameStacking))
    return max((int(piece.num_frames) for piece in pieces), default=1)


def frames_left_to_replay(learner: Any) -> int:
    """How many frames a learner expects in each sampled observation."""
    pieces = learner._learner_connector.connectors
    return next((int(own.num_frames) for own in pieces if isinstance(own, StackedByReplay)), 1)


def unstacked(space: Any, depth: int) -> Any:
    """The space of one frame, given that of a stack."""
    return space if depth == 1 else Box(space.low[..., :1], space.high[..., :1], dtype=space.dtype)


def stacked(space: Any, depth: int) -> Any:
    """The space of a stack, given that of one frame if it is known."""
    if depth == 1 or space is None:
        return space
    return Box(np.tile(space.low, depth), np.tile(space.high, depth), dtype=space.dtype)
