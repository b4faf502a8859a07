"""The Ray actors: the shards, and the keeper that owns and replaces them.

Ray can restart an actor itself, but not after `ray.kill`, and the new process would not know
how many came before it. This module imports no RLlib, so that the keeper is a small process.
"""

from typing import Any, NamedTuple

import ray
from ray import cloudpickle

# Ray ignores the strategy of an actor that reserves nothing at all, hence the one byte.
_DEFAULT_OPTIONS = {"num_cpus": 0, "memory": 1, "scheduling_strategy": "SPREAD"}


class Seat(NamedTuple):
    """A shard's actor, and the life that it started with.

    A *life* numbers one run of a shard's ids. It is the shard's index modulo the number of
    shards, and is never given out twice.
    """

    actor: Any
    life: int


class Loss(NamedTuple):
    """What a shard held, and the steps that it had been given."""

    added: int = 0
    items: int = 0


class Shard:
    """Hosts the `Holding` that the pickled `recipe` builds."""

    def __init__(self, recipe: bytes, life: int) -> None:
        self._holding = cloudpickle.loads(recipe)(life)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._holding, method)(*args)


class Keeper:
    """Owns the shards, so that they outlive any user that asks for one to be replaced."""

    def __init__(self, recipe: bytes, count: int, actor_options: dict[str, Any]) -> None:
        self._recipe, self._count, self._options = recipe, count, actor_options
        self._seats = [self._start(life) for life in range(count)]
        self._next_life = count
        self._losses: dict[int, Loss] = {}

    def seats(self) -> list[Seat]:
        return self._seats

    def losses(self) -> list[Loss]:
        """One for each restart."""
        return list(self._losses.values())

    def replace(self, life: int, loss: Loss) -> Seat:
        """The successor of a dead shard. Of several reports on it, the latest news counts."""
        index = life % self._count
        self._losses[life] = max(self._losses.get(life, loss), loss)
        if self._seats[index].life == life:
            self._seats[index] = self._start(self.new_lives()[index])
        return self._seats[index]

    def new_lives(self, above: int = 0) -> list[int]:
        """An unused life for each shard. These and all later ones are above `above`."""
        count = self._count
        first = max(self._next_life, (above // count + 1) * count)
        self._next_life = first + count
        return list(range(first, first + count))

    def _start(self, life: int) -> Seat:
        actor = ray.remote(Shard).options(**_DEFAULT_OPTIONS | self._options | {"max_restarts": 0})
        return Seat(actor.remote(self._recipe, life), life)
