"""One game, and the checks that it passes before it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import Array, Data, nests, options, prioritization


@dataclass(eq=False)
class Game:
    """A game of T moves, as arrays or lists. It is checked and copied when it is saved.

    Attributes:
        observations: T + 1 of them. For a Dict or Tuple space, a dict or tuple of such arrays.
        actions: T whole numbers below A, the number of actions.
        rewards: T numbers, each as the player who made the move sees it.
        root_values: T search values, each as the player to move sees it.
        policies: The search's distribution at each move, of shape (T, A).
        to_plays: T + 1 whole numbers that say whose move it is. None is one player.
        metadata: Anything, by name. `agent_id` and `network_id` group the statistics.
        truncated: The game was cut off, rather than played to its end.

    Example:
        >>> game = Game(
        ...     observations=[[0.0], [1.0], [2.0]],
        ...     actions=[1, 0],
        ...     rewards=[0.0, 1.0],
        ...     root_values=[0.5, 0.9],
        ...     policies=[[0.25, 0.75], [1.0, 0.0]],
        ... )
        >>> len(game)
        2
    """

    observations: Any
    actions: Any
    rewards: Any
    root_values: Any
    policies: Any
    to_plays: Any = None
    metadata: Any = None
    truncated: bool = False

    def __len__(self) -> int:
        """The number of moves."""
        return len(self.actions)


def checked(game: Game) -> Game:
    """`game` as arrays of the stored dtypes, or a `ValueError` that names the field."""
    if not isinstance(game, Game):
        raise ValueError(f"game must be a Game, got {type(game).__name__}")
    actions = _numbers("actions", game.actions, np.int32)
    if actions.ndim != 1 or not len(actions):
        raise ValueError(f"actions must be a list of one or more moves, got shape {actions.shape}")
    moves = len(actions)

    policies = _policies(game.policies, moves)
    if actions.min() < 0 or actions.max() >= policies.shape[1]:
        raise ValueError(
            f"actions must be from 0 to {policies.shape[1] - 1}, as the policies have "
            f"{policies.shape[1]} entries, got {actions.min()} to {actions.max()}"
        )

    metadata = {} if game.metadata is None else game.metadata
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise ValueError("metadata must be a dict whose keys are strings")
    to_plays = np.zeros(moves + 1, np.int32) if game.to_plays is None else game.to_plays
    return Game(
        _observations(game.observations, moves + 1),
        actions,
        _series("rewards", game.rewards, np.float32, moves),
        _series("root_values", game.root_values, np.float32, moves),
        policies,
        _series("to_plays", to_plays, np.int32, moves + 1),
        dict(metadata),
        options.flag("truncated", game.truncated),
    )


def checked_priorities(priorities: Any, moves: int) -> Array | None:
    """The initial priorities of a game of `moves` moves, if it has any."""
    if priorities is None:
        return None
    values = prioritization.check_priorities(nests.as_values(priorities), "priorities")
    if len(values) != moves:
        raise ValueError(f"priorities must have {moves} entries, one a move, got {len(values)}")
    return values


def checked_refresh(game_id: Any, root_values: Any, policies: Any) -> tuple[int, Data]:
    """A game's id, and those of its new search results that are given, as the stored dtypes.

    Their lengths can only be checked against the game itself.
    """
    game_id, results = options.integer("id", game_id, 0, 2**63 - 1), {}
    if root_values is not None:
        values = _numbers("root_values", root_values, np.float32)
        if not values.ndim or values.shape[1:] not in ((), (1,)):
            raise ValueError(f"root_values must have one entry a move, got shape {values.shape}")
        results["root_values"] = values.reshape(-1)
    if policies is not None:
        results["policies"] = _policies(policies, None)
    return game_id, results


def _policies(raw: Any, moves: int | None) -> Array:
    policies = _numbers("policies", raw, np.float32)
    if policies.ndim != 2 or moves not in (None, len(policies)) or not policies.size:
        expected = f"({moves or 'moves'}, actions)"
        raise ValueError(f"policies must have shape {expected}, got {policies.shape}")
    if policies.min() < 0:
        raise ValueError(f"policies must not be negative, got {policies.min()}")
    return policies


def _numbers(name: str, raw: Any, dtype: type[np.generic]) -> Array:
    given = nests.as_values(list(raw) if isinstance(raw, tuple) else raw)
    if not isinstance(given, np.ndarray) or given.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of numbers, with rows of one length")
    with np.errstate(all="ignore"):
        values = given.astype(dtype, copy=False)
    whole = dtype is np.int32
    fit = values == given if whole else np.isfinite(values)
    if not fit.all():
        expected = "whole numbers that fit in int32" if whole else "finite as float32"
        raise ValueError(f"{name} must be {expected}, got {given[~fit][0]}")
    return values


def _series(name: str, raw: Any, dtype: type[np.generic], count: int) -> Array:
    values = _numbers(name, raw, dtype)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} must have {count} entries, got shape {values.shape}")
    return values.reshape(count)


def _observations(raw: Any, count: int) -> Any:
    if isinstance(raw, list) and raw and isinstance(raw[0], dict):
        try:
            raw = nests.map_leaves(lambda *steps: list(steps), *raw)
        except (LookupError, TypeError, ValueError):
            raise ValueError("observations must all have the same members") from None
    observations = nests.as_values(raw)
    for leaf in list(nests.leaves(observations)) or [np.empty(0)]:
        if leaf.dtype.kind not in "biuf":
            raise ValueError("observations must be numbers, all of one shape")
        if leaf.shape[:1] != (count,):
            each = "" if leaf is observations else " in each member of a dict or tuple"
            raise ValueError(
                f"observations must have {count} entries{each}, one more than there are "
                f"actions, got shape {leaf.shape}"
            )
    return observations
