"""Stores games in a table, one item for each game.

The group "moves" has a row for each move. The group "games" has one row for each game, with its
final observation, its metadata and its statistics.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core import (
    Array,
    Backend,
    ColumnFactory,
    Data,
    Dump,
    GroupRows,
    Items,
    PriorityRule,
    Schema,
    Table,
    kernel,
    nests,
)
from . import players, targets
from .game import Game

_MOVES, _GAMES = "moves", "games"
_PLAYED = ("observations", "actions", "rewards", "root_values", "policies", "to_plays")
_UNROLLED = ("actions", "rewards", "value_target", "policies")
_ROLES = {"Agents": "agent_id", "Networks": "network_id"}
_SCALARS: dict[Hashable, dict[str, Any]] = {
    _MOVES: {
        "actions": np.int32,
        "rewards": np.float32,
        "root_values": np.float32,
        "to_plays": np.int32,
        "value_target": np.float32,
        "game": np.int64,
    },
    _GAMES: {
        "to_plays": np.int32,
        "truncated": np.bool_,
        "total_value": np.float64,
        "draws": np.int64,
        "agent_id": np.int64,
        "network_id": np.int64,
    },
}


class GameStore(Backend):
    """The newest `window_size` games. It takes checked input.

    A move's position in its group is the id that `batch_indexes` holds. Value targets are
    worked out once, as a game arrives, so sampling costs the same for any `td_steps`.
    """

    def __init__(self, kind: type, settings: Mapping[str, Any], seed: Any) -> None:
        super().__init__(kind, settings, seed)
        self._table = self._new_table()
        self._horizon = min(settings["td_steps"], 2**62), settings["discount"]

    def __len__(self) -> int:
        with self.guard.lock:
            return len(self._table)

    def add(self, game: Game, priorities: Array | None) -> None:
        """Store a game, and evict the oldest if the window is full."""
        count = len(game)
        lengths, truncated = np.array([count]), np.array([game.truncated])
        moves = {name: nests.select(getattr(game, name), slice(count)) for name in _PLAYED}
        moves["value_target"] = self._value_targets(moves, lengths, truncated)
        game_row = {
            "observations": nests.select(game.observations, slice(count, None)),
            "to_plays": game.to_plays[count:],
            "metadata": nests.objects([game.metadata]),
            "truncated": truncated,
            "total_value": game.rewards.sum(dtype=np.float64, keepdims=True),
            "draws": np.zeros(1, np.int64),
        }
        for key in _ROLES.values():
            game_row[key] = np.array([players.digest(players.read_id(game.metadata.get(key)))])
        by_group: dict[Hashable, GroupRows] = {
            _MOVES: GroupRows(moves, count, lengths, priorities),
            _GAMES: GroupRows(game_row, 1),
        }
        with self.guard:
            moves["game"] = np.full(count, self._table.ids.stop, np.int64)
            self._table.add(Items(1, by_group))

    def sample(self, count: int) -> Data:
        """Drawn positions' observations, and the targets for `unroll_steps` steps from there."""
        with self.guard.lock:
            table = self._table
            if not len(table):
                raise ValueError("cannot sample: no game has been saved yet")
            positions, weights = table.draw(self.rng, count, self.beta(), _MOVES)
            first = table.read_rows(_MOVES, positions, ["observations", "game"])
            starts, lengths = table.bounds(_MOVES, first["game"])
            game_columns = (table.column(_GAMES, name) for name in ("draws", "truncated"))
            truncated = _note_draws(first["game"], *game_columns)
            rings = [table.column(_MOVES, name) for name in _UNROLLED]
            shape = count, self.options["unroll_steps"]
            actions = self.rng.integers(rings[-1].shape[1], size=shape, dtype=np.int32)
            unroll: Any = targets.unroll
            rewards, values, policies, policy_mask, value_mask = unroll(
                positions, starts + lengths - positions, truncated, *rings, actions
            )
        return {
            "observations": first["observations"],
            "actions": actions,
            "target_rewards": rewards,
            "target_values": values,
            "target_policies": policies,
            "policy_mask": policy_mask,
            "value_mask": value_mask,
            "weights": weights.astype(np.float32),
            "batch_indexes": positions,
        }

    def update(self, positions: Any, errors: Any) -> None:
        with self.guard.lock:
            self._table.update({_MOVES: (positions, errors)})

    def priorities(self) -> Array:
        with self.guard.lock:
            return self._table.priorities(_MOVES)

    def games(self) -> Iterator[tuple[Game, Array]]:
        """Yield each game held now with its priorities, skipping any that is evicted meanwhile.

        The lock is released between games, so that other threads can use the buffer.
        """
        with self.guard.lock:
            table, ids = self._table, self._table.ids
            first, priorities = table.positions(_MOVES).start, table.priorities(_MOVES)
        for game_id in ids:
            with self.guard.lock:
                if game_id not in table.ids:
                    continue
                positions = nests.ranges(*table.bounds(_MOVES, np.array([game_id])))
                moves = table.read_rows(_MOVES, positions, _PLAYED)
                game_row = table.read_rows(_GAMES, np.array([game_id]))
            for name in ("observations", "to_plays"):
                moves[name] = nests.map_leaves(
                    lambda *both: np.concatenate(both), moves[name], game_row[name]
                )
            metadata, truncated = game_row["metadata"][0], bool(game_row["truncated"][0])
            yield (
                Game(**moves, metadata=metadata, truncated=truncated),
                priorities[positions - first],
            )

    def sample_bytes(self) -> int:
        """The bytes that each position adds to a batch. There must be a game."""
        with self.guard.lock:
            oldest = np.array([self._table.positions(_MOVES).start])
            row = self._table.read_rows(_MOVES, oldest, ["observations", "policies"])
        supports = (self.options[name] for name in ("reward_support", "value_support"))
        rewards, values = (support[2] + 1 if support else 1 for support in supports)
        moves, actions, masks, weight_and_id = (
            self.options["unroll_steps"],
            row["policies"].size,
            2,
            3,
        )
        words = moves * (1 + rewards) + (moves + 1) * (values + actions + masks) + weight_and_id
        return int(sum(leaf.nbytes for leaf in nests.leaves(row["observations"])) + 4 * words)

    def stats(self, detailed: bool) -> dict[str, float]:
        """Figures over the games held, in O(games log games). The caller holds the lock."""
        table = self._table
        ids, moves = np.arange(table.ids.start, table.ids.stop), table.group_stats(_MOVES)
        names = ["total_value", "draws", *_ROLES.values()]
        held = table.read_rows(_GAMES, ids, names) if len(ids) else dict.fromkeys(names, ids)
        divisor = max(1, len(ids))
        figures = {
            "Total number of games": table.steps_added,
            "Games in buffer": len(ids),
            "Positions in buffer": moves["num_entries"],
            "Number of agents": len(np.unique(held["agent_id"])),
            "Number of networks": len(np.unique(held["network_id"])),
            "Average total value": float(held["total_value"].sum()) / divisor,
            "Average game length": moves["num_entries"] / divisor,
            "Average number of batches per history": int(held["draws"].sum()) / divisor,
        }
        figures = {f"Replay Buffer/{name}": value for name, value in figures.items()}
        if detailed and len(ids):
            for role, key in _ROLES.items():
                _, firsts, which = np.unique(held[key], return_index=True, return_inverse=True)
                examples = table.read_rows(_GAMES, ids[firsts], ["metadata"])["metadata"]
                counts, totals = np.bincount(which), np.bincount(which, held["total_value"])
                for metadata, count, total in zip(examples, counts, totals, strict=True):
                    name = f"{role}/{players.read_id(metadata.get(key))}"
                    figures[f"{name}: games played"] = int(count)
                    figures[f"{name}: average total value"] = float(total / count)
        return figures

    def _new_table(self) -> Table:
        rule = PriorityRule(self.options["alpha"], self.options["eps"])
        factory = ColumnFactory(Schema())
        return Table(self.options["window_size"], factory, lambda _: "game", rule, by_row=True)

    def _value_targets(self, moves: Data, lengths: Array, truncated: Array) -> Array:
        # Copies are contiguous and writable, so one compiled version serves every caller.
        series = (moves[name].copy() for name in ("rewards", "root_values", "to_plays"))
        rewards, root_values, to_plays = series
        return targets.value_targets(
            rewards, root_values, to_plays, lengths, truncated, *self._horizon
        )

    def _steps_added(self) -> int:
        return self._table.positions(_MOVES).stop

    def _dump_contents(self) -> Dump:
        return {"table": self._table.dump()}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        """The value targets are worked out afresh, for this buffer's `td_steps` and discount."""
        if dump["class"] != self.class_name:
            raise ValueError(f"it is of a {dump['class']}, expected a {self.class_name}")
        table = self._new_table()
        table.restore(dump["table"])
        if table.held_groups or table.ids.stop:
            ids, held = np.arange(table.ids.start, table.ids.stop), table.positions(_MOVES)
            positions, lengths = np.arange(held.start, held.stop), table.bounds(_MOVES, ids)[1]
            _check_layout(table, ids, lengths)
            moves = table.read_rows(_MOVES, positions, _SCALARS[_MOVES])
            if not np.array_equal(moves["game"], ids.repeat(lengths)):
                raise ValueError("the moves do not match the games")
            truncated = table.read_rows(_GAMES, ids, ["truncated"])["truncated"]
            stored = table.column(_MOVES, "value_target")
            stored[positions % len(stored)] = self._value_targets(moves, lengths, truncated)
        return lambda: setattr(self, "_table", table)


def _check_layout(table: Table, ids: Array, lengths: Array) -> None:
    """Check a restored table's columns and lengths, since the kernels check no bounds."""
    layout = table.layout()
    policies = layout[_MOVES]["policies"]
    fits = policies.dtype == np.float32 and policies.ndim == 2 and policies.shape[1] > 0
    fits &= set(_PLAYED) <= layout[_MOVES].keys()
    fits &= {"observations", "metadata"} <= layout[_GAMES].keys()
    for key, dtypes in _SCALARS.items():
        for name, dtype in dtypes.items():
            fits = fits and layout[key][name].dtype == dtype and layout[key][name].ndim == 1
    starts, row_counts = table.bounds(_GAMES, ids)
    one_each = (
        np.array_equal(starts, ids) and row_counts.all() and table.positions(_GAMES) == table.ids
    )
    if not (fits and one_each and len(lengths) and lengths.min() > 0):
        raise ValueError("its columns are not those of games")


@kernel
def _note_draws(games: Array, draws: Array, truncated: Array) -> Array:
    """Count a draw of each of `games`, and say which of them were truncated."""
    cut = np.empty(len(games), np.bool_)
    for i in range(len(games)):
        slot = games[i] % len(draws)
        draws[slot] += 1
        cut[i] = truncated[slot]
    return cut
