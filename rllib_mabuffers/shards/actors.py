"""The Ray actors: the shards, and the keeper that replaces them.

Ray can restart an actor itself, but not after `ray.kill`, and the new process would not know
how many came before it. So the keeper replaces shards, and Ray restarts only the keeper. This
module imports no RLlib, so that the keeper is a small process.
"""

import json
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import ActorPlacementGroupRemoved
from ray.experimental import internal_kv

from .placement import group_is_removed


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


def start_shard(recipe: bytes, life: int, options: dict[str, Any]) -> Seat:
    """Start a shard, which lasts no longer than this process. A name gets the life appended."""
    if group_is_removed(options):  # Ray would let the actor wait for ever.
        raise ActorPlacementGroupRemoved
    if options.get("name"):
        options = options | {"name": f"{options['name']}-{life}"}
    return Seat(ray.remote(Shard).options(**options).remote(recipe, life), life)


class Keeper:
    """Gives all users the same successor for a dead shard, and counts the losses.

    It owns the successors, so that they outlive the user that asked for them. They end with the
    keeper and are then replaced like any dead shard. The first shards belong to the process that
    made the buffer, and outlive the keeper. So do its records, which are in Ray's key-value store.
    """

    def __init__(self, recipe: bytes, count: int, options: dict[str, Any], key: bytes) -> None:
        self._recipe, self._count, self._options, self._key = recipe, count, options, key
        self._successors: dict[int, Seat] = {}
        records = internal_kv._internal_kv_get(key)
        next_life, losses = json.loads(records) if records else (count, [])
        self._next_life: int = next_life
        self._losses = {life: Loss(*loss) for life, loss in losses}

    def successors(self) -> dict[int, Seat]:
        """The latest successor of each shard that has one, by the shard's index."""
        return self._successors

    def losses(self) -> list[Loss]:
        """One for each restart."""
        return list(self._losses.values())

    def replace(self, life: int, loss: Loss) -> Seat:
        """The successor of the dead shard that started with `life`.

        Several users may report the same death. The report with the most steps added is the
        most recent one, so that is the loss that is recorded.
        """
        index = life % self._count
        self._losses[life] = max(self._losses.get(life, loss), loss)
        if index not in self._successors or self._successors[index].life == life:
            new_life = self.new_lives()[index]
            self._successors[index] = start_shard(self._recipe, new_life, self._options)
        self._record()
        return self._successors[index]

    def new_lives(self, above: int = 0) -> list[int]:
        """An unused life for each shard. These and all later ones are above `above`."""
        count = self._count
        first = max(self._next_life, (above // count + 1) * count)
        self._next_life = first + count
        self._record()
        return list(range(first, first + count))

    def _record(self) -> None:
        records = json.dumps([self._next_life, list(self._losses.items())])
        internal_kv._internal_kv_put(self._key, records.encode())


def forget_records(key: bytes) -> None:
    """Remove what a keeper has recorded under `key`."""
    internal_kv._internal_kv_del(key)
