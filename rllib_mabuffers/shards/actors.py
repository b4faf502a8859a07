"""The Ray actors: the shards, and the supervisor that replaces them.

Ray can restart an actor itself, but not after `ray.kill`, and the new process would not know how
many came before it. So the supervisor replaces shards, and Ray restarts only the supervisor. This
module imports no RLlib, so that the supervisor is a small process.
"""

import json
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import ActorPlacementGroupRemoved

from ..compat import key_value_store
from .placement import group_is_removed


class ShardHandle(NamedTuple):
    """A shard's actor, and the generation that it started with.

    A shard's *generation* is stored in the high bits of the ids that it hands out. A replacement
    gets a new generation, so that updates meant for its predecessor's items are recognised and
    dropped. A generation modulo the number of shards is the shard's index.
    """

    actor: Any
    generation: int


class ShardCounts(NamedTuple):
    """The env steps ever added to a shard, and the items that it holds."""

    added: int = 0
    items: int = 0


class Shard:
    """Hosts the `ShardServer` that the pickled `recipe` builds."""

    def __init__(self, recipe: bytes, generation: int) -> None:
        self._server = cloudpickle.loads(recipe)(generation)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._server, method)(*args)


def start_shard(recipe: bytes, generation: int, options: dict[str, Any]) -> ShardHandle:
    """Start a shard's actor, which ends when this process does.

    If `options` has a name, the generation is appended to it.
    """
    if group_is_removed(options):  # Ray would let the actor wait for ever.
        raise ActorPlacementGroupRemoved
    if options.get("name"):
        options = options | {"name": f"{options['name']}-{generation}"}
    return ShardHandle(ray.remote(Shard).options(**options).remote(recipe, generation), generation)


class Supervisor:
    """Replaces dead shards, and records what they held.

    All users that report a dead shard get the same successor. The supervisor owns the successors,
    so that they outlive the user that asked for them. They end with the supervisor and are then
    replaced like any dead shard. The first shards belong to the process that made the buffer, and
    outlive the supervisor. So do its records, which are in Ray's key-value store.
    """

    def __init__(self, recipe: bytes, count: int, options: dict[str, Any], key: bytes) -> None:
        self._recipe, self._count, self._options, self._key = recipe, count, options, key
        self._successors: dict[int, ShardHandle] = {}
        records = key_value_store.get(key)
        next_generation, lost_counts = json.loads(records) if records else (count, [])
        self._next_generation: int = next_generation
        self._lost_counts = {generation: ShardCounts(*counts) for generation, counts in lost_counts}

    def successors(self) -> dict[int, ShardHandle]:
        """The latest successor of each shard that has one, by the shard's index."""
        return self._successors

    def losses(self) -> list[ShardCounts]:
        """The last known counts of each shard that has died."""
        return list(self._lost_counts.values())

    def replace(self, generation: int, counts: ShardCounts) -> ShardHandle:
        """The successor of the dead shard that started with `generation`.

        Several users may report the same death. The report with the most steps added is the
        most recent one, so its `counts` are recorded.
        """
        index = generation % self._count
        self._lost_counts[generation] = max(self._lost_counts.get(generation, counts), counts)
        if index not in self._successors or self._successors[index].generation == generation:
            new_generation = self.new_generations()[index]
            self._successors[index] = start_shard(self._recipe, new_generation, self._options)
        self._record()
        return self._successors[index]

    def new_generations(self, above: int = 0) -> list[int]:
        """An unused generation for each shard. These and all later ones are above `above`."""
        count = self._count
        first = max(self._next_generation, (above // count + 1) * count)
        self._next_generation = first + count
        self._record()
        return list(range(first, first + count))

    def _record(self) -> None:
        records = json.dumps([self._next_generation, list(self._lost_counts.items())])
        key_value_store.put(self._key, records.encode())


def forget_records(key: bytes) -> None:
    """Remove what a supervisor has recorded under `key`."""
    key_value_store.delete(key)
