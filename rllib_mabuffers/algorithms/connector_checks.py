"""Refuses env-to-module connectors that would silently spoil masks, states or demonstrations."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from ray.rllib.connectors import env_to_module as rllib
from ray.rllib.connectors.common.frame_stacking import FrameStacking

from ..compat.runner_hooks import DEFAULT_PIECES
from .observations import MASK, has_member


def spoiled_members(pieces: list[Any], names: tuple[str, ...]) -> Iterator[str]:
    """A message for each piece that hides one of the observations' members `names`."""
    for piece in _added(pieces):
        for name in names:
            before = _count(piece.input_observation_space, name)
            rescales = name == MASK and isinstance(piece, rllib.MeanStdFilter)
            if before and (rescales or _count(piece.observation_space, name) < before):
                yield (
                    f"The connector {type(piece).__name__} would hide the observations' {name!r}. "
                    "Remove it: the modules flatten the other members themselves"
                )


def spoiled_demonstrations(pieces: list[Any]) -> Iterator[str]:
    """A message for each piece that may store observations on another scale than the env's."""
    for piece in _added(pieces):
        # Demonstrations that these have not reshaped are refused for their shape.
        if type(piece) not in (rllib.FlattenObservations, FrameStacking):
            yield (
                f"The connector {type(piece).__name__} may change observations before they are "
                "stored, but the demonstrations do not pass through it. Make that change in the "
                "env, and in the demonstrations"
            )


def _added(pieces: list[Any]) -> list[Any]:
    return [piece for piece in pieces if type(piece) not in DEFAULT_PIECES]


def _count(space: Any, name: str) -> int:
    """How many agents' observations have the member, given the space of one agent or of all."""
    by_agent = space.values() if isinstance(space, gym.spaces.Dict) else ()
    return sum(has_member(own, name) for own in (space, *by_agent))
