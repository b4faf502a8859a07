"""Saves, samples and refreshes the games of a `GameReplay`."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import asdict, dataclass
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
    Schema,
    Table,
    dumps,
    nests,
    options,
    prioritization,
    refusals,
)
from . import layout, sampling, targets
from .game import Game
from .layout import GAMES, MOVES
from .tallies import Tally, new_tallies

_IN_TARGETS = ("rewards", "root_values", "to_plays")
_ROUNDING = 0.02  # How far from 1 a policy may sum. It allows for bfloat16.


@dataclass(frozen=True)
class GameSettings:
    """Checked options, under their constructor names."""

    window_size: int
    unroll_steps: int
    td_steps: int
    discount: float
    alpha: float
    eps: float
    beta: options.Schedule
    value_support: list[Any] | None
    reward_support: list[Any] | None
    draw: str
    normalize_weights: str
    new_priority: str


class GameStore(Backend):
    """The newest `window_size` games. It takes checked input.

    A game's id is that of its item. A move's position in its group is the id that `batch_indexes`
    holds. Value targets are worked out as a game arrives or is refreshed, so sampling costs the
    same for any `td_steps`.
    """

    def __init__(self, kind: type, settings: GameSettings, seed: Any) -> None:
        super().__init__(kind, asdict(settings), seed)
        self._settings = settings
        self._table = self._new_table()
        self._tallies, self._warn = new_tallies(), refusals.Warner()
        self._stalest: OrderedDict[int, None] = OrderedDict()
        """The ids of the games held, in the order in which they were last saved or refreshed."""
        self._horizon = min(settings.td_steps, 2**62), settings.discount
        self._by_game = settings.draw == "games"
        self._by_batch = settings.normalize_weights == "batch"

    def __len__(self) -> int:
        with self.guard.lock:
            return len(self._table)

    def add(self, game: Game, given: Array | None) -> None:
        """Store a game, and evict the oldest if the window is full."""
        count, (moves, game_row) = len(game), layout.rows_of(game)
        lengths = np.array([count])
        moves["value_target"], totals = self._values(moves, lengths, game_row["truncated"])
        game_row["total_value"] = totals
        self._warn_unless_distributions(game.policies)
        with self.guard:
            table, ids = self._table, self._table.ids
            names = [tally.id_of(game.metadata) for tally in self._tallies]
            if given is None and self._settings.new_priority == "held":
                given = np.full(count, table.largest_held(MOVES))
            moves["game"] = np.full(count, ids.stop, np.int64)
            by_group: dict[Hashable, GroupRows] = {
                MOVES: GroupRows(moves, count, lengths, given),
                GAMES: GroupRows(game_row, 1),
            }
            table.add(Items(1, by_group))
            self._stalest[ids.stop] = None
            if len(self._stalest) > len(table):
                del self._stalest[ids.start]
            for tally, name in zip(self._tallies, names, strict=True):
                tally.count(name, totals.item())

    def sample(self, count: int) -> Data:
        """Drawn positions' observations, and the targets for `unroll_steps` steps from there."""
        with self.guard.lock:
            table, rng = self._table, self.rng
            if not len(table):
                raise ValueError("cannot sample: no game has been saved yet")
            if self._by_game:
                starts = sampling.draw_by_game(table, rng, count)
            else:
                starts = sampling.draw_by_position(table, rng, count, self.beta(), self._by_batch)
            return sampling.unrolled(table, rng, starts, self._settings.unroll_steps)

    def update(self, positions: Any, errors: Any) -> None:
        with self.guard.lock:
            counted = sampling.is_move if self._by_game else None
            self._table.update_group(MOVES, (positions, errors), counted)

    def priorities(self) -> Array:
        with self.guard.lock:
            return self._table.priorities(MOVES)

    def games(self) -> Iterator[tuple[Game, Array]]:
        """Yield each game held now with its priorities, skipping any that is evicted meanwhile.

        The lock is released between games, so that other threads can use the buffer.
        """
        with self.guard.lock:
            table, ids = self._table, self._table.ids
            first, held = table.positions(MOVES).start, table.priorities(MOVES)
        for game_id in ids:
            with self.guard.lock:
                if game_id not in table.ids:
                    continue
                game = layout.read_game(table, game_id)
                positions = layout.positions_of(table, game_id)
            yield game, held[positions - first]

    def stalest_games(self, count: int) -> Iterator[tuple[int, Game]]:
        """As `games`, for the `count` that are stalest now, each after its id."""
        with self.guard.lock:
            table, ids = self._table, list(itertools.islice(self._stalest, count))
        for game_id in ids:
            with self.guard.lock:
                if game_id not in table.ids:
                    continue
                game = layout.read_game(table, game_id)
            yield game_id, game

    def refresh(self, game_id: int, results: Data) -> None:
        """Replace a game's `root_values` or `policies` with those in `results`, if it is held."""
        with self.guard:
            table = self._table
            if game_id >= table.ids.stop:
                raise ValueError(
                    f"id must be a saved game's, below {table.ids.stop}, got {game_id}"
                )
            if game_id < table.ids.start:
                return
            positions = layout.positions_of(table, game_id)
            for name, values in results.items():
                if values.shape != (
                    shape := (len(positions), *table.column(MOVES, name).shape[1:])
                ):
                    raise ValueError(
                        f"{name} of game {game_id} must have shape {shape}, got {values.shape}"
                    )
            if "policies" in results:
                self._warn_unless_distributions(results["policies"])
            if "root_values" in results:
                moves = table.read_rows(MOVES, positions, _IN_TARGETS) | results
                truncated = table.read_rows(GAMES, np.array([game_id]), ["truncated"])["truncated"]
                value_targets, _ = self._values(moves, np.array([len(positions)]), truncated)
                results = results | {"value_target": value_targets}
            table.overwrite(MOVES, positions, results)
            self._stalest.move_to_end(game_id)

    def sample_bytes(self) -> int:
        """The bytes that each position adds to a batch. There must be a game."""
        with self.guard.lock:
            oldest = np.array([self._table.positions(MOVES).start])
            row = self._table.read_rows(MOVES, oldest, ["observations", "policies"])
        supports = self._settings.reward_support, self._settings.value_support
        rewards, values = (support[2] + 1 if support else 1 for support in supports)
        moves, actions = self._settings.unroll_steps, row["policies"].size
        masks, weight_and_id = 2, 3
        words = moves * (1 + rewards) + (moves + 1) * (values + actions + masks) + weight_and_id
        return int(sum(leaf.nbytes for leaf in nests.leaves(row["observations"])) + 4 * words)

    def stats(self, detailed: bool) -> dict[str, float]:
        """The figures, in O(games held) and O(ids) if `detailed`. The caller holds the lock."""
        table, (agents, networks) = self._table, self._tallies
        ids, moves = np.arange(table.ids.start, table.ids.stop), len(table.positions(MOVES))
        names = ["total_value", "draws"]
        held = table.read_rows(GAMES, ids, names) if len(ids) else dict.fromkeys(names, ids)
        divisor = max(1, len(ids))
        figures = {
            "Total number of games": table.steps_added,
            "Games in buffer": len(ids),
            "Positions in buffer": moves,
            "Number of agents": len(agents),
            "Number of networks": len(networks),
            "Average total value": float(held["total_value"].sum()) / divisor,
            "Average game length": moves / divisor,
            "Average number of batches per history": int(held["draws"].sum()) / divisor,
        }
        figures = {f"Replay Buffer/{name}": value for name, value in figures.items()}
        if detailed:
            figures.update([*agents.figures(), *networks.figures()])
        return figures

    def _warn_unless_distributions(self, policies: Array) -> None:
        sums = policies.sum(1, dtype=np.float64)
        if (odd := sums[np.abs(sums - 1) > _ROUNDING]).size:
            self._warn(
                "policies",
                f"A move's policy sums to {odd[0]:.3g}, not 1, and becomes a target as it is. "
                "Divide visit counts by their sum.",
            )

    def _new_table(self) -> Table:
        rule = prioritization.PriorityRule(self._settings.alpha, self._settings.eps)
        factory = ColumnFactory(Schema())
        return Table(self._settings.window_size, factory, lambda _: "game", rule, by_row=True)

    def _values(self, moves: Data, lengths: Array, truncated: Array) -> tuple[Array, Array]:
        """The value target of each move and the total value of each game, for games end to end."""
        # Copies are contiguous and writable, so one compiled version serves every caller.
        rewards, root_values, to_plays = (moves[name].copy() for name in _IN_TARGETS)
        td_steps, discount = self._horizon
        return (
            targets.value_targets(
                rewards, root_values, to_plays, lengths, truncated, td_steps, discount
            ),
            targets.total_values(rewards, to_plays, lengths, discount),
        )

    def _steps_added(self) -> int:
        return self._table.positions(MOVES).stop

    def _dump_contents(self) -> Dump:
        return {
            "table": self._table.dump(),
            "tallies": {tally.role: tally.dump() for tally in self._tallies},
            "stalest": dumps.Stream.of(np.fromiter(self._stalest, np.int64, len(self._stalest))),
        }

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        """The held games' values are worked out afresh, for this `td_steps` and discount."""
        if dump["class"] != self.class_name:
            raise ValueError(f"it is of a {dump['class']}, expected a {self.class_name}")
        table = self._new_table()
        layout.restore(table, dump["table"])
        ids, held = np.arange(table.ids.start, table.ids.stop), table.positions(MOVES)
        if len(ids):
            positions = np.arange(held.start, held.stop)
            moves = table.read_rows(MOVES, positions, _IN_TARGETS)
            truncated = table.read_rows(GAMES, ids, ["truncated"])["truncated"]
            value_targets, totals = self._values(moves, table.bounds(MOVES, ids)[1], truncated)
            table.overwrite(MOVES, positions, {"value_target": value_targets})
            table.overwrite(GAMES, ids, {"total_value": totals})
        tallies, stalest = _restored_tallies(dump, table, ids), _restored_order(dump, table, ids)

        def commit() -> None:
            self._table, self._tallies, self._stalest = table, tallies, stalest

        return commit


def _restored_tallies(dump: Dump, table: Table, ids: Array) -> tuple[Tally, Tally]:
    """The tallies of a dump. Where it has none, they start from the games `ids` in `table`."""
    tallies = new_tallies()
    if dump["tallies"] is not None:
        for tally in tallies:
            tally.restore(dump["tallies"][tally.role])
    elif len(ids):
        held = table.read_rows(GAMES, ids, ["metadata", "total_value"])
        for metadata, total in zip(held["metadata"], held["total_value"].tolist(), strict=True):
            for tally in tallies:
                tally.count(tally.id_of(metadata), total)
    return tallies


def _restored_order(dump: Dump, table: Table, ids: Array) -> OrderedDict[int, None]:
    """The games `ids`, stalest first."""
    order = dump["stalest"].expect(np.int64, len(dump["stalest"])).read()
    order = order[order >= table.ids.start]
    if not np.array_equal(np.sort(order), ids):
        raise ValueError("the stalest games do not match the games")
    return OrderedDict.fromkeys(order.tolist())
