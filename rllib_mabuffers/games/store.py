"""Games in a table: each is one item, with a row for each move and one row for the whole."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core.columns.factory import ColumnFactory
from ..core.common import ring
from ..core.common.dumps import Dump
from ..core.common.kernel import kernel
from ..core.common.nests import Array, Data, leaves, map_leaves, objects, select
from ..core.items.group import Group
from ..core.selection.selector import PriorityRule, Selector
from ..core.table import GroupRows, Items, Table
from . import players, targets
from .game import Game

_MOVES, _GAMES = "moves", "games"
_PLAYED = ("observations", "actions", "rewards", "root_values", "policies", "to_plays")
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


class GameStore:
    """The newest `window_size` games. It takes checked input, and has no lock of its own.

    A move's position in its group is the id that `batch_indexes` holds. Value targets are
    worked out once, as a game arrives, so sampling costs the same for any `td_steps`.
    """

    def __init__(
        self, window_size: int, priority_rule: PriorityRule, td_steps: int, discount: float
    ) -> None:
        self._table = Table(
            window_size, ColumnFactory(), lambda _: "game", row_priority_rule=priority_rule
        )
        self._horizon = min(td_steps, 2**62), discount

    def __len__(self) -> int:
        return len(self._table)

    @property
    def ids(self) -> range:
        """The games held, by order of arrival."""
        return range(self._table.selector.head, self._table.selector.tail)

    @property
    def positions(self) -> Selector:
        """The moves held, and their priorities."""
        return self._moves.selector if self._table.groups else Selector()

    @property
    def _moves(self) -> Group:
        return self._table.groups[_MOVES]

    @property
    def _games(self) -> Group:
        return self._table.groups[_GAMES]

    def add(self, game: Game, priorities: Array | None) -> None:
        """Store a game, and evict the oldest if the window is full."""
        count = len(game)
        lengths, truncated = np.array([count]), np.array([game.truncated])
        moves = {name: select(getattr(game, name), slice(count)) for name in _PLAYED}
        moves["value_target"] = self._value_targets(moves, lengths, truncated)
        moves["game"] = np.full(count, self.ids.stop, np.int64)
        whole = {
            "observations": select(game.observations, slice(count, None)),
            "to_plays": game.to_plays[count:],
            "metadata": objects([game.metadata]),
            "truncated": truncated,
            "total_value": game.rewards.sum(dtype=np.float64, keepdims=True),
            "draws": np.zeros(1, np.int64),
        }
        for key in _ROLES.values():
            whole[key] = np.array([players.digest(players.read_id(game.metadata.get(key)))])
        parts: dict[Hashable, GroupRows] = {
            _MOVES: GroupRows(moves, count, lengths, priorities),
            _GAMES: GroupRows(whole, 1),
        }
        self._table.add(Items(1, parts))

    def _value_targets(self, moves: Data, lengths: Array, truncated: Array) -> Array:
        # Copies are contiguous and writable, so one compiled version serves every caller.
        series = (moves[name].copy() for name in ("rewards", "root_values", "to_plays"))
        rewards, root_values, to_plays = series
        return targets.value_targets(
            rewards, root_values, to_plays, lengths, truncated, *self._horizon
        )

    def span(self, game_id: int) -> range:
        """The positions of a game's moves."""
        return range(self._moves.spans.start(game_id), self._moves.spans.start(game_id + 1))

    def game(self, game_id: int) -> Game:
        """A copy of a game that is held."""
        span = self.span(game_id)
        moves = self._moves.rows.read(np.arange(span.start, span.stop), _PLAYED)
        whole = self._games.rows.read(np.array([game_id]))
        for name in ("observations", "to_plays"):
            moves[name] = map_leaves(lambda *parts: np.concatenate(parts), moves[name], whole[name])
        return Game(**moves, metadata=whole["metadata"][0], truncated=bool(whole["truncated"][0]))

    def widths(self) -> tuple[int, int]:
        """The bytes of one observation, and the number of actions."""
        row = self._moves.rows.read(np.array([self.positions.head]), ["observations", "policies"])
        return sum(leaf.nbytes for leaf in leaves(row["observations"])), row["policies"].size

    def unroll(self, positions: Array, steps: int, rng: np.random.Generator) -> Data:
        """The observations at `positions`, and the targets for `steps` steps from there."""
        rows, wholes = self._moves.rows, self._games.rows
        first = rows.read(positions, ["observations", "game"])
        starts, lengths = self._moves.spans.bounds(first["game"])
        truncated = _note_draws(first["game"], wholes.array("draws"), wholes.array("truncated"))
        policies = rows.array("policies")
        actions = rng.integers(policies.shape[1], size=(len(positions), steps), dtype=np.int32)
        rewards, values, policies, policy_mask, value_mask = targets.unroll(
            positions, starts + lengths - positions, truncated,
            rows.array("actions"), rows.array("rewards"), rows.array("value_target"), policies,
            actions,
        )  # fmt: skip
        return {
            "observations": first["observations"],
            "actions": actions,
            "target_rewards": rewards,
            "target_values": values,
            "target_policies": policies,
            "policy_mask": policy_mask,
            "value_mask": value_mask,
        }

    def stats(self, detailed: bool) -> dict[str, float]:
        """Figures over the games held, in O(games log games)."""
        ids = np.arange(self.ids.start, self.ids.stop)
        names = ["total_value", "draws", *_ROLES.values()]
        held = self._games.rows.read(ids, names) if len(ids) else dict.fromkeys(names, ids)
        divisor = max(1, len(ids))
        figures = {
            "Total number of games": self.ids.stop,
            "Games in buffer": len(ids),
            "Positions in buffer": len(self.positions),
            "Number of agents": len(np.unique(held["agent_id"])),
            "Number of networks": len(np.unique(held["network_id"])),
            "Average total value": float(held["total_value"].sum()) / divisor,
            "Average game length": len(self.positions) / divisor,
            "Average number of batches per history": int(held["draws"].sum()) / divisor,
        }
        figures = {f"Replay Buffer/{name}": value for name, value in figures.items()}
        if detailed and len(ids):
            for role, key in _ROLES.items():
                _, firsts, which = np.unique(held[key], return_index=True, return_inverse=True)
                examples = self._games.rows.read(ids[firsts], ["metadata"])["metadata"]
                counts, totals = np.bincount(which), np.bincount(which, held["total_value"])
                for metadata, count, total in zip(examples, counts, totals, strict=True):
                    name = f"{role}/{players.read_id(metadata.get(key))}"
                    figures[f"{name}: games played"] = int(count)
                    figures[f"{name}: average total value"] = float(total / count)
        return figures

    def dump(self) -> Dump:
        return self._table.dump()

    def restore(self, dump: Dump) -> None:
        """Fill this new shelf from a dump, with targets for its own `td_steps` and discount."""
        self._table.restore(dump)
        if not self._table.groups and not self.ids.stop:
            return
        ids = np.arange(self.ids.start, self.ids.stop)
        rows = self._moves.rows
        lengths = self._moves.spans.bounds(ids)[1]
        self._check_layout(lengths)
        moves = rows.read(np.arange(rows.head, rows.tail), _SCALARS[_MOVES])
        if not np.array_equal(moves["game"], ids.repeat(lengths)):
            raise ValueError("the moves do not match the games")
        truncated = self._games.rows.read(ids, ["truncated"])["truncated"]
        values = self._value_targets(moves, lengths, truncated)
        ring.write(rows.array("value_target"), rows.head, values)

    def _check_layout(self, lengths: Array) -> None:
        """Kernels check no bounds, so what they will be handed is checked here."""
        none = np.empty(0, np.int64)
        moves = self._moves.rows.read(none, _PLAYED)
        self._games.rows.read(none, ["observations", "metadata"])
        policies = moves["policies"]
        fits = policies.dtype == np.float32 and policies.ndim == 2 and policies.shape[1] > 0
        for key, dtypes in _SCALARS.items():
            for name, column in self._table.groups[key].rows.read(none, dtypes).items():
                fits = fits and column.dtype == dtypes[name] and column.ndim == 1
        if not (fits and self._games.spans.one_each and len(lengths) and lengths.min() > 0):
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
