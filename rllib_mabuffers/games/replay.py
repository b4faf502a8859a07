"""The replay buffer for MuZero."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..core.buffer import Buffer, with_capacity_as
from ..core.common import options
from ..core.common.dumps import Dump
from ..core.common.errors import within_memory
from ..core.common.nests import Array, Data
from ..core.selection.selector import PriorityRule
from .game import Game, checked, checked_priorities
from .store import GameStore
from .targets import optional_support


class GameReplay(Buffer):
    """Keeps the newest games, and samples positions with their unrolled targets.

    Args:
        window_size: The games that are kept.
        unroll_steps: K, the moves that follow each sampled position.
        td_steps: The rewards that a value target sums before it bootstraps.
        discount: From 0 to 1.
        alpha: Positions are drawn in proportion to priority ** alpha. 0 is uniform.
        beta: The exponent of the importance weights, or ``[[moves saved, value], ...]``.
        seed: None takes one from NumPy's global generator.
        eps: Is added to each error to make it a priority.
        value_support: ``(low, high, size)`` makes value targets two-hot over size + 1 bins.
        reward_support: The same for rewards.

    >>> replay = GameReplay(window_size=100, unroll_steps=2, td_steps=5, discount=0.5)
    >>> replay.save_game(Game([[0.0], [1.0]], [1], [4.0], [3.0], [[0.25, 0.75]]))
    >>> batch = replay.sample(1)
    >>> batch["target_values"].tolist(), batch["policy_mask"].tolist()
    ([[4.0, 0.0, 0.0]], [[1.0, 0.0, 0.0]])
    >>> replay.update_priorities(batch["batch_indexes"], [0.5])
    """

    def __init__(
        self,
        window_size: int,
        unroll_steps: int,
        td_steps: int,
        discount: float,
        alpha: float = 0.0,
        beta: options.Schedule = 1.0,
        seed: int | None = None,
        *,
        eps: float = 1e-6,
        value_support: Any = None,
        reward_support: Any = None,
    ) -> None:
        self.window_size = options.integer("window_size", window_size)
        self.unroll_steps = options.integer("unroll_steps", unroll_steps, 0, options.MOST_STEPS)
        self.td_steps = options.integer("td_steps", td_steps)
        self.discount = options.number("discount", discount, high=1.0)
        self.value_support = optional_support("value_support", value_support)
        self.reward_support = optional_support("reward_support", reward_support)
        self._priority_rule = PriorityRule(
            options.number("alpha", alpha), options.number("eps", eps)
        )
        self._beta = options.schedule("beta", beta)
        settings = {
            "window_size": self.window_size,
            "unroll_steps": self.unroll_steps,
            "td_steps": self.td_steps,
            "discount": self.discount,
            **self._priority_rule._asdict(),
            "beta": self._beta,
            "value_support": self.value_support and list(self.value_support),
            "reward_support": self.reward_support and list(self.reward_support),
        }
        self._start(settings, seed)
        self._shelf = self._new_shelf()

    def _new_shelf(self) -> GameStore:
        return GameStore(self.window_size, self._priority_rule, self.td_steps, self.discount)

    def save_game(self, game: Game, priorities: Any = None) -> None:
        """Store a copy of `game`. `priorities` has one entry a move; None is the maximum."""
        game = checked(game)
        priorities = checked_priorities(priorities, len(game))
        with self._guard:
            self._shelf.add(game, priorities)

    def num_games(self) -> int:
        """The games held."""
        with self._guard.lock:
            return len(self._shelf)

    @within_memory("batch_size")
    def sample(self, batch_size: int) -> Data:
        """Draw `batch_size` positions by priority. With K unroll steps and A actions:

        ``observations`` (B, ...), ``actions`` and ``target_rewards`` (B, K), ``target_values``,
        ``policy_mask`` and ``value_mask`` (B, K + 1), ``target_policies`` (B, K + 1, A),
        ``weights`` and ``batch_indexes`` (B,). Two-hot targets have a last axis of bins.
        """
        batch_size = options.count("batch_size", batch_size)
        with self._guard.lock:
            if not len(self._shelf):
                raise ValueError("cannot sample: no game has been saved yet")
            selector = self._shelf.positions
            beta = options.value_at(self._beta, selector.tail)
            positions, weights = selector.draw(self._rng, batch_size, beta)
            batch = self._shelf.unroll(positions, self.unroll_steps, self._rng)
        if self.value_support:
            batch["target_values"] = self.value_support.encode(batch["target_values"])
        if self.reward_support:
            batch["target_rewards"] = self.reward_support.encode(batch["target_rewards"])
        return batch | {"weights": weights.astype("float32"), "batch_indexes": positions}

    def update_priorities(self, batch_indexes: Any, errors: Any) -> None:
        """Set priorities to |error| + eps. A position may have a row of errors."""
        with self._guard.lock:
            selector = self._shelf.positions
            selector.update(*selector.check_update(batch_indexes, errors))

    def priorities(self) -> Array:
        """The priority of every position held, oldest first, before the exponent."""
        with self._guard.lock:
            return self._shelf.positions.priorities()

    def stats(self, detailed: bool = False) -> dict[str, float]:
        """Figures over the games held. `detailed` adds those of each agent and network."""
        with self._guard.lock:
            return self._shelf.stats(options.flag("detailed", detailed))

    def games(self) -> list[Game]:
        """A copy of every game held, oldest first."""
        with self._guard.lock:
            return [self._shelf.game(game_id) for game_id in self._shelf.ids]

    def _backup(self) -> Iterator[tuple[Game, Array]]:
        """The games held now and their priorities, but for those evicted before their turn.

        Other threads go on between one game and the next.
        """
        with self._guard.lock:
            shelf, ids = self._shelf, self._shelf.ids
            first, priorities = shelf.positions.head, shelf.positions.priorities()
        for game_id in ids:
            with self._guard.lock:
                if game_id not in shelf.ids:
                    continue
                game, span = shelf.game(game_id), shelf.span(game_id)
            yield game, priorities[span.start - first : span.stop - first]

    def _sample_bytes(self) -> int:
        """The bytes that each position adds to a batch. There must be a game."""
        with self._guard.lock:
            observation, actions = self._shelf.widths()
        rewards, values = (
            support.size + 1 if support else 1
            for support in (self.reward_support, self.value_support)
        )
        moves, masks, weight_and_id = self.unroll_steps, 2, 3
        words = moves * (1 + rewards) + (moves + 1) * (values + actions + masks) + weight_and_id
        return observation + 4 * words

    @classmethod
    def _from_dump(cls, dump: Dump, overrides: Mapping[str, Any]) -> Buffer:
        return super()._from_dump(dump, with_capacity_as("window_size", overrides))

    def _dump(self) -> Dump:
        return {"table": self._shelf.dump()}

    def _restore(self, dump: Dump) -> Callable[[], None]:
        if dump["class"] != GameReplay.__name__:
            raise ValueError(f"it is of a {dump['class']}, expected a GameReplay")
        shelf = self._new_shelf()
        shelf.restore(dump["table"])
        return lambda: setattr(self, "_shelf", shelf)
