"""How games lie in a table, one item for each game.

The group "moves" has a row for each move. The group "games" has one row for each game, with its
final observation, its metadata and its statistics.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core import Array, Data, Dump, Table, nests
from .game import Game

MOVES, GAMES = "moves", "games"

_PLAYED = ("observations", "actions", "rewards", "root_values", "policies", "to_plays")
_SCALARS: dict[Hashable, dict[str, Any]] = {
    MOVES: {
        "actions": np.int32,
        "rewards": np.float32,
        "root_values": np.float32,
        "to_plays": np.int32,
        "value_target": np.float32,
        "game": np.int64,
    },
    GAMES: {
        "to_plays": np.int32,
        "truncated": np.bool_,
        "total_value": np.float64,
        "draws": np.int64,
    },
}


def rows_of(game: Game) -> tuple[Data, Data]:
    """A checked game's rows in both groups, without the columns that the store works out."""
    count = len(game)
    moves = {name: nests.select(getattr(game, name), slice(count)) for name in _PLAYED}
    return moves, {
        "observations": nests.select(game.observations, slice(count, None)),
        "to_plays": game.to_plays[count:],
        "metadata": nests.objects([game.metadata]),
        "truncated": np.array([game.truncated]),
        "draws": np.zeros(1, np.int64),
    }


def positions_of(table: Table, game_id: int) -> Array:
    """The positions of a held game's moves."""
    return nests.ranges(*table.bounds(MOVES, np.array([game_id])))


def read_game(table: Table, game_id: int) -> Game:
    """A copy of a held game."""
    moves = table.read_rows(MOVES, positions_of(table, game_id), _PLAYED)
    game_row = table.read_rows(GAMES, np.array([game_id]))
    for name in ("observations", "to_plays"):
        moves[name] = nests.map_leaves(
            lambda *both: np.concatenate(both), moves[name], game_row[name]
        )
    return Game(**moves, metadata=game_row["metadata"][0], truncated=bool(game_row["truncated"][0]))


def restore(table: Table, dump: Dump) -> None:
    """Fill a new table from a dump, and check it, since the kernels check no bounds."""
    table.restore(dump)
    if not (table.held_groups or table.ids.stop):
        return
    ids, held = np.arange(table.ids.start, table.ids.stop), table.positions(MOVES)
    layout, lengths = table.layout(), table.bounds(MOVES, ids)[1]
    policies = layout[MOVES]["policies"]
    fits = policies.dtype == np.float32 and policies.ndim == 2 and policies.shape[1] > 0
    fits &= set(_PLAYED) <= layout[MOVES].keys()
    fits &= {"observations", "metadata"} <= layout[GAMES].keys()
    for key, dtypes in _SCALARS.items():
        for name, dtype in dtypes.items():
            fits = fits and layout[key][name].dtype == dtype and layout[key][name].ndim == 1
    starts, row_counts = table.bounds(GAMES, ids)
    one_each = (
        np.array_equal(starts, ids) and row_counts.all() and table.positions(GAMES) == table.ids
    )
    if not (fits and one_each and len(lengths) and lengths.min() > 0):
        raise ValueError("its columns are not those of games")
    owners = table.read_rows(MOVES, np.arange(held.start, held.stop), ["game"])["game"]
    if not np.array_equal(owners, ids.repeat(lengths)):
        raise ValueError("the moves do not match the games")
