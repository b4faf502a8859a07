"""Draws positions from a table of games, and reads the batch that starts at them."""

from typing import Any

import numpy as np

from ..core import Array, Data, Table, kernel, nests
from . import targets
from .layout import GAMES, MOVES

FINAL_POSITION = -1
"""What `batch_indexes` has for a game's final position, which is no move and has no priority."""

Starts = tuple[Array, Array, Array, Any, Array]
"""For each drawn position: its game, its index, the moves left, its observation and its weight."""

_UNROLLED = ("actions", "rewards", "value_target", "policies")


def draw_by_position(
    table: Table, rng: np.random.Generator, count: int, beta: float, by_batch: bool
) -> Starts:
    """Draw among all moves by priority. With `by_batch`, the largest weight drawn is 1."""
    if by_batch:
        # Beta comes after the division, or one tiny priority could round every weight to 0.
        positions, ratios = table.draw(rng, count, 1.0, MOVES)
        weights = (ratios / ratios.max()) ** beta
    else:
        positions, weights = table.draw(rng, count, beta, MOVES)
    first = table.read_rows(MOVES, positions, ["observations", "game"])
    starts, lengths = table.bounds(MOVES, first["game"])
    return first["game"], positions, starts + lengths - positions, first["observations"], weights


def draw_by_game(table: Table, rng: np.random.Generator, count: int) -> Starts:
    """Draw games evenly, and then one of each game's T + 1 positions evenly."""
    games, weights = table.draw(rng, count, 1.0, GAMES)
    starts, lengths = table.bounds(MOVES, games)
    offsets = rng.integers(lengths + 1)
    ends = np.flatnonzero(offsets == lengths)
    # A final position has no move. It reads the last one, and then gets its own observation.
    positions = starts + np.minimum(offsets, lengths - 1)
    first = table.read_rows(MOVES, positions, ["observations"])
    first = nests.overlaid(first, ends, table.read_rows(GAMES, games[ends], ["observations"]))
    positions[ends] = FINAL_POSITION
    return games, positions, lengths - offsets, first["observations"], weights


def is_move(indexes: Array) -> Any:
    """Which of a batch's indexes have a priority."""
    return indexes != FINAL_POSITION


def unrolled(table: Table, rng: np.random.Generator, starts: Starts, steps: int) -> Data:
    """The batch with the targets for `steps` moves from each of `starts`."""
    games, positions, moves_left, observations, weights = starts
    truncated = _note_draws(games, table.column(GAMES, "draws"), table.column(GAMES, "truncated"))
    rings = [table.column(MOVES, name) for name in _UNROLLED]
    actions = rng.integers(rings[-1].shape[1], size=(len(games), steps), dtype=np.int32)
    unroll: Any = targets.unroll
    rewards, values, policies, policy_mask, value_mask = unroll(
        positions, moves_left, truncated, *rings, actions
    )
    return {
        "observations": observations,
        "actions": actions,
        "target_rewards": rewards,
        "target_values": values,
        "target_policies": policies,
        "policy_mask": policy_mask,
        "value_mask": value_mask,
        "weights": weights.astype(np.float32),
        "batch_indexes": positions,
    }


@kernel
def _note_draws(games: Array, draws: Array, truncated: Array) -> Array:
    """Count a draw of each of `games`, and say which of them were truncated."""
    cut = np.empty(len(games), np.bool_)
    for i in range(len(games)):
        slot = games[i] % len(draws)
        draws[slot] += 1
        cut[i] = truncated[slot]
    return cut
