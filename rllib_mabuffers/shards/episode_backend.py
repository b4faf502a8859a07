"""The backend of a `ShardedReplay` whose shards hold episode buffers.

A user reads episodes into chunks, and sends each to its episode's shard. For sampling and updating
it has an empty episode buffer of its own, the *front*, which draws from the shards. So arguments,
results and remembered samples are exactly those of one buffer.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

from ..compat.buffer_types import buffer_class
from ..compat.chunks import read_chunks
from ..core import Data, Dump, backend_of, chunks, options, subclasses
from ..episodes.backend import EpisodeBackend, group_label
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from . import columns
from .backend import ShardBackend
from .episode_dealing import Homes, episode_dealer, scanned
from .episode_server import EpisodeServer
from .input_checks import InputChecks
from .routing import Delivery, home_of
from .saving import Dealer
from .store import EpisodeShardStore, ShardLost
from .transfer import CHUNK_BYTES

_METHODS = (
    "add", "add_dataset", "sample", "sample_batch", "sample_joint", "sample_sequences",
    "update_priorities", "get_state", "set_state",
)  # fmt: skip


class _NoGuard(contextlib.nullcontext[None]):
    """The front needs no lock besides the user's, and must not defer signals while it waits."""

    lock = contextlib.nullcontext()


class EpisodeShardBackend(ShardBackend):
    """An episode's id picks its shard."""

    _server = EpisodeServer

    def __init__(self, kind: type, shard_class: Any, given: Any, count: int, *args: Any) -> None:
        for method in _METHODS:
            if subclasses.overrides(shard_class, method):
                raise ValueError(
                    f"ShardedReplay would never call {shard_class.__name__}.{method}, because it "
                    "works across all shards. Override that method on ShardedReplay instead"
                )
        if given.get("demonstrations") is not None:
            raise ValueError("shards hold no demonstrations: store them with add_dataset instead")
        default = (
            inspect.signature(subclasses.own_class(shard_class)).parameters["capacity"].default
        )
        capacity = options.integer("capacity", given.get("capacity", default))
        if capacity < count:
            raise ValueError(f"capacity must be at least num_shards, {count}, got {capacity}")
        given = {name: value for name, value in given.items() if name != "num_shards"}
        super().__init__(kind, shard_class, given | {"capacity": capacity // count}, count, *args)

    def add(self, given: Any, keywords: dict[str, Any]) -> None:
        count = len(self.client)
        episodes = read_chunks(given, self._front_backend.stored)
        self._send(episodes, lambda chunk: home_of(chunk.episode, count), keywords)

    def add_dataset(self, source: Any, **keywords: Any) -> None:
        """The data set is read whole first, so that a refusal of it changes no shard."""
        buffer, homes = self._new_buffer(), Homes(len(self.client), self.settings.capacity)
        buffer.add_dataset(source, **keywords)
        staged = backend_of(buffer).trajectories
        has_priorities = any((buffer.priorities(key) != 1).any() for key in staged.held_groups)
        for block in scanned(staged, 1 + staged.stats(False)["est_size_bytes"] // CHUNK_BYTES):
            for steps in () if has_priorities else (own for c in block for own in c.agents):
                steps.data.pop(chunks.PRIORITY, None)
            self._send(block, homes, {})

    def store(self, in_detail: bool = True) -> EpisodeShardStore:
        fetch = functools.partial(self._fetch_statuses, in_detail)
        return EpisodeShardStore(self.client, fetch, self._count_undelivered, self._known)

    def sample(
        self, num_items: Any, policy_id: Hashable | None, beta: Any, others: dict[str, Any]
    ) -> Any:
        chosen = {} if policy_id is None else {"modules_to_sample": [policy_id]}
        return self.call("sample", num_items, beta=beta, **chosen, **others)

    def update(self, priorities: Any, module_id: Any) -> None:
        self.call("update_priorities", priorities, module_id)

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The result of one of the front's methods. If a shard is lost, it starts over."""
        with self.guard:
            while True:
                store = self.store(in_detail=method != "sample_batch")
                with self._front_backend.drawing_from(store), contextlib.suppress(ShardLost):
                    return getattr(self._front, method)(*args, **kwargs)

    @functools.cached_property
    def _front(self) -> MultiAgentEpisodeReplayBuffer:
        front = self._new_buffer()
        backend = backend_of(front)
        backend.guard, backend.rng = _NoGuard(), self.rng
        backend.for_learner = self.for_learner
        return front

    @property
    def _front_backend(self) -> EpisodeBackend:
        return backend_of(self._front)

    @functools.cached_property
    def _known(self) -> dict[Hashable, None]:
        """The modules that this user has seen in any shard, even one that has since been lost."""
        return {}

    def _new_buffer(self) -> MultiAgentEpisodeReplayBuffer:
        """An empty buffer in this process, with the capacity of all shards."""
        kind: type[MultiAgentEpisodeReplayBuffer] = buffer_class(
            self.options["replay_buffer_config"]["type"]
        )
        settings: dict[str, Any] = dataclasses.asdict(self.settings) | {"capacity": self.capacity}
        return kind(**settings, **self.functions, seed=0)

    def _send(
        self, given: list[chunks.EpisodeChunk], home: Callable[[chunks.EpisodeChunk], int],
        keywords: dict[str, Any],
    ) -> None:  # fmt: skip
        front = self._front_backend
        found = map(front.trajectories.with_state_apart, given)
        episodes = [chunk._replace(agents=list(chunk.agents)) for chunk in found]
        places = [(c.agents, i) for c in episodes for i, steps in enumerate(c.agents) if steps.rows]

        def deliver(checked: list[Data]) -> None:
            for (agents, i), data in zip(places, checked, strict=True):
                agents[i] = self._with_data(agents[i], data)
            by_home: dict[int, list[chunks.EpisodeChunk]] = {}
            for chunk in episodes:
                by_home.setdefault(home(chunk), []).append(chunk)
            self._sender.send([Delivery(own, index) for index, own in by_home.items()], keywords)

        steps = [agents[i] for agents, i in places]
        self._admit([(front.stored.home_of(own.group), own.data) for own in steps], deliver)

    def _with_data(self, steps: chunks.AgentSteps, data: Data) -> chunks.AgentSteps:
        """`steps` with the checked `data`, and an end that is treated alike."""
        label = group_label(steps.group)
        end = columns.portable(label, steps.end, self._warn)
        if data["obs"] is not steps.data["obs"]:
            end = columns.converted(label, end, {"obs": data["obs"]})
        return steps._replace(data=data, end=end)

    def _new_checks(self) -> InputChecks:
        return InputChecks(self.client, self._warn, group_label, lambda _, data: data)

    def _new_dealer(self) -> Dealer:
        return episode_dealer(len(self.client), self.settings.capacity)

    def _dump_contents(self) -> Dump:
        return super()._dump_contents() | {"history": self._front_backend.history.dump()}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        commit_shards, front = super()._stage_contents(dump), self._front_backend
        history = front.history.restored(dump["history"] if self.has_priorities else [])

        def commit() -> None:
            front.history = history
            commit_shards()

        return commit
