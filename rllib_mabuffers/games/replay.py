"""The replay buffer for MuZero."""

from typing import Any

from ..core import Array, Buffer, Data, options, refusals
from .game import Game, checked, checked_priorities, checked_refresh
from .store import GameSettings, GameStore
from .targets import optional_support


class GameReplay(Buffer[GameStore]):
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
        draw: "positions" draws among all moves held. "games" draws a game evenly, and then one of
            its positions evenly, the final one included. It needs an `alpha` of 0.
        normalize_weights: Importance weights are divided by the largest in the "buffer", or by the
            largest in the "batch".
        new_priority: A game without priorities gets the largest that an update has "ever" set, or
            the largest that is "held" now.

    Example:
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
        draw: str = "positions",
        normalize_weights: str = "buffer",
        new_priority: str = "ever",
    ) -> None:
        self.window_size = options.integer("window_size", window_size)
        self.unroll_steps = options.integer("unroll_steps", unroll_steps, 0, options.MOST_STEPS)
        self.td_steps = options.integer("td_steps", td_steps)
        self.discount = options.number("discount", discount, high=1.0)
        self.value_support = optional_support("value_support", value_support)
        self.reward_support = optional_support("reward_support", reward_support)
        settings = GameSettings(
            window_size=self.window_size,
            unroll_steps=self.unroll_steps,
            td_steps=self.td_steps,
            discount=self.discount,
            alpha=options.number("alpha", alpha),
            eps=options.number("eps", eps),
            beta=options.schedule("beta", beta),
            value_support=self.value_support and list(self.value_support),
            reward_support=self.reward_support and list(self.reward_support),
            draw=options.choice("draw", draw, ("positions", "games")),
            normalize_weights=options.choice(
                "normalize_weights", normalize_weights, ("buffer", "batch")
            ),
            new_priority=options.choice("new_priority", new_priority, ("ever", "held")),
        )
        if settings.draw == "games" and settings.alpha:
            raise ValueError(f"draw='games' draws evenly, so alpha must be 0, got {alpha!r}")
        for name, default in (("beta", 1.0), ("normalize_weights", "buffer")):
            if getattr(settings, name) != default and not settings.alpha:
                message = f"{name} has no effect, since alpha is 0 and so every weight is 1"
                options.warn_once((GameReplay, name), message)
        self._backend = GameStore(type(self), settings, seed)

    def save_game(self, game: Game, priorities: Any = None) -> None:
        """Store a copy of `game`. `priorities` has one entry a move, or see `new_priority`."""
        game = checked(game)
        self._backend.add(game, checked_priorities(priorities, len(game)))

    def num_games(self) -> int:
        """The games held."""
        return len(self._backend)

    @refusals.within_memory("batch_size")
    def sample(self, batch_size: int) -> Data:
        """Draw `batch_size` positions by priority. With K unroll steps and A actions:

        ``observations`` (B, ...), ``actions`` and ``target_rewards`` (B, K), ``target_values``,
        ``policy_mask`` and ``value_mask`` (B, K + 1), ``target_policies`` (B, K + 1, A),
        ``weights`` and ``batch_indexes`` (B,). Two-hot targets have a last axis of bins.
        A game's final position, which only ``draw="games"`` gives, has the index -1.
        """
        batch = self._backend.sample(options.count("batch_size", batch_size))
        if self.value_support:
            batch["target_values"] = self.value_support.encode(batch["target_values"])
        if self.reward_support:
            batch["target_rewards"] = self.reward_support.encode(batch["target_rewards"])
        return batch

    def update_priorities(self, batch_indexes: Any, errors: Any) -> None:
        """Set priorities to |error| + eps. A position may have a row of errors."""
        self._backend.update(batch_indexes, errors)

    def priorities(self) -> Array:
        """The priority of every position held, oldest first, before the exponent."""
        return self._backend.priorities()

    def stats(self, detailed: bool = False) -> dict[str, float]:
        """Figures for a dashboard. `detailed` adds those of each agent and network ever seen."""
        with self._backend.guard.lock:
            return self._backend.stats(options.flag("detailed", detailed))

    def games(self) -> list[Game]:
        """A copy of every game held, oldest first."""
        with self._backend.guard.lock:
            return [game for game, _ in self._backend.games()]

    def stalest_games(self, n: int) -> list[tuple[int, Game]]:
        """Up to `n` pairs (id, copy of the game), the longest since saved or refreshed first."""
        with self._backend.guard.lock:
            return list(self._backend.stalest_games(options.count("n", n, 0)))

    def refresh_game(self, id: int, root_values: Any = None, policies: Any = None) -> None:
        """Replace the search results that are given, and work out the game's targets afresh.

        The game becomes the least stale. Its priorities and its turn to be evicted stay as they
        are. An `id` that has been evicted is ignored.
        """
        self._backend.refresh(*checked_refresh(id, root_values, policies))
