"""`MultiAgentReplayBuffer`, on which the other batch buffers build."""

import contextlib
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.replay_buffers import multi_agent_replay_buffer as rllib
from ray.rllib.utils.replay_buffers.replay_buffer import StorageUnit

from ..compat.naming import AnswersToItsName
from ..compat.replay_options import arguments, given_weight, warn_of_idle_weight
from ..compat.timing import Durations
from ..core.buffer import Buffer
from ..core.columns.factory import ColumnFactory
from ..core.common import options
from ..core.common.dumps import Dump
from ..core.common.errors import located, reading, within_memory
from ..core.common.nests import Array, Data, concatenate, select
from ..core.table import Items
from .cutting import as_items, cut
from .lockstep import cut_lockstep
from .policy_buffer import Picks, PolicyBuffer, Shared
from .policy_rows import BEGINS, PolicyRows, as_multi_agent, label, read_policy_rows, row_weights
from .rllib_state import is_rllibs, stored_items
from .settings import ALL_POLICIES, parse
from .whole_episodes import Progress

_SHORT_FRAGMENTS = 10  # How many in a row bring a warning.


class MultiAgentReplayBuffer(Buffer, rllib.MultiAgentReplayBuffer, metaclass=AnswersToItsName):
    """Uniform replay of `SampleBatch`es, with one table for each policy.

    Args:
        capacity: Timesteps for each policy, or env steps in lockstep.
        storage_unit: What is drawn as one item: "timesteps" (steps, or slices of them),
            "sequences" (zero-padded), "episodes" or "fragments".
        num_shards: Divides `capacity`.
        replay_mode: "independent", or "lockstep" to draw the same env steps for all policies.
        replay_sequence_override: Recut incoming sequences rather than keep them.
        replay_sequence_length: The most steps in a slice or sequence, burn-in included.
        replay_burn_in: How many earlier steps each sequence starts with.
        replay_zero_init_states: Start sequences from zeros, not from the stored state.
        underlying_buffer_config: May name RLlib's `ReplayBuffer` or `PrioritizedReplayBuffer`.
        min_sample_size: A sample that would have fewer rows for a policy (env steps in
            lockstep) has exactly this many. Set it to the train batch size.
        frame_stack: Observations are this many frames along their last axis; store each once.
        storage_dir: Keep large columns in memory-mapped files in this directory.
        seed: Makes samples repeatable. By default it comes from NumPy's global generator.

    Example:
        >>> buffer = MultiAgentReplayBuffer(capacity=100)
        >>> buffer.add(SampleBatch({"obs": [1.0, 2.0], "rewards": [0.0, 1.0]}))
        >>> buffer.sample(8)["default_policy"]["obs"].shape
        (8,)
    """

    _prioritized = False
    _draws_only = True
    """False where `_pick` does more than draw."""

    def __init__(
        self,
        capacity: int | float | str = 10000,
        storage_unit: str | StorageUnit = "timesteps",
        num_shards: int = 1,
        replay_mode: str | rllib.ReplayMode = "independent",
        replay_sequence_override: bool = True,
        replay_sequence_length: int = 1,
        replay_burn_in: int = 0,
        replay_zero_init_states: bool = True,
        underlying_buffer_config: dict[str, Any] | None = None,
        *,
        min_sample_size: int | None = None,
        frame_stack: int | None = None,
        storage_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        settings = parse(self._public_name(), arguments(locals()), self._prioritized)
        self._options = settings
        self._start(settings.as_arguments(), seed)
        self._shared = Shared(self._guard, self._rng)
        super().__init__(capacity=1)  # RLlib allocates by capacity, for storage we do not use.
        self._storage_rules = settings.new_storage(self._guard)
        self._short_fragments = 0
        self.add_batch_timer, self.replay_timer = Durations(), Durations()
        self.replay_buffers: dict[Hashable, PolicyBuffer] = {}
        self.capacity = settings.capacity
        self.storage_unit = StorageUnit(settings.storage_unit)
        self.replay_mode = rllib.ReplayMode(settings.replay_mode)
        self.replay_sequence_override = settings.replay_sequence_override
        self.replay_sequence_length = settings.replay_sequence_length
        self.replay_burn_in = settings.replay_burn_in
        self.replay_zero_init_states = settings.replay_zero_init_states
        self.underlying_buffer_config = underlying_buffer_config

    def __len__(self) -> int:
        """The items held, over all policies."""
        with self._guard.lock:
            return sum(map(len, self.replay_buffers.values()))

    @property
    def num_added(self) -> int:
        """The env steps ever added."""
        return self._shared.env_steps

    @property
    def _num_added(self) -> int:
        """RLlib's name for it."""
        return self._shared.env_steps

    @_num_added.setter
    def _num_added(self, env_steps: int) -> None:
        self._shared.env_steps = env_steps

    def add(
        self, batch: SampleBatch | MultiAgentBatch | None, weight: Any = None, **kwargs: Any
    ) -> None:
        """Store a copy of `batch`, evicting the oldest items to make room.

        In a prioritized buffer, `weight=` sets the priority of all new items: one number, or a
        dict of them by policy. If anything is wrong a `ValueError` says what, and nothing is
        stored for any policy.
        """
        if kwargs:
            options.warn_of_unknown("add", kwargs, ["weight"])
        if weight is not None and self._options.priority_rule is None:
            warn_of_idle_weight(self._public_name())
        if batch is None:
            return
        with self._guard:
            start = perf_counter()
            batch = as_multi_agent(batch)
            fragments = read_policy_rows(batch, self._storage_rules.warn)
            if not fragments:
                return
            try:
                added = batch.count
                if self._options.lockstep:
                    added = self._add_lockstep(fragments, weight)
                elif weight is not None or not self._add_steps(fragments):
                    self._add_independent(fragments, weight)
            except BaseException:
                self._storage_rules.abandon()
                raise
            self._shared.env_steps += int(added)
            self.add_batch_timer.append(perf_counter() - start)

    def add_batch(
        self, batch: SampleBatch | MultiAgentBatch | None, *args: Any, **kwargs: Any
    ) -> None:
        """RLlib's earlier name for `add`."""
        self.add(batch, *args, **kwargs)

    @within_memory("num_items")
    def sample(
        self, num_items: int, policy_id: Hashable | None = None, beta: Any = None, **kwargs: Any
    ) -> MultiAgentBatch:
        """Draw `num_items` items, with replacement, for each policy or for `policy_id` alone.

        In a prioritized buffer, `beta=` overrides the exponent of the importance weights.
        """
        if kwargs:
            options.warn_of_unknown("sample", kwargs, ["num_items", "policy_id", "beta"])
        number = options.count("num_items", num_items, 0)
        plan = self._options.beta if beta is None else options.schedule("beta", beta)
        with self._guard.lock:
            start, sources = perf_counter(), self.replay_buffers
            if policy_id is not None and sources:
                if self._options.lockstep:
                    raise ValueError("policy_id cannot be given in lockstep mode")
                sources = {policy_id: self._policy_buffer(policy_id)}
            if (wanted := self._shared.wanted) is not None:
                sources = {k: s for k, s in sources.items() if s._table.groups.keys() & wanted}
            batches, count = {}, 0
            beta = options.value_at(plan, self._shared.env_steps)
            for key, source in sources.items():
                if self._draws_only and (batch := source._sample_steps(number, beta)) is not None:
                    batches[key] = batch
                    count += batch.count
                elif (picks := self._pick(source, number, beta)) is not None:
                    served, steps = source._serve(picks)
                    batches.update(served)
                    count += steps
            self.replay_timer.append(perf_counter() - start)
            return MultiAgentBatch(batches, count)

    def priorities(self, policy_id: Hashable | None = None) -> Array:
        """A policy's priorities before the exponent, oldest item first.

        `policy_id` may be left out where there is just one table, as in lockstep.
        """
        with self._guard.lock:
            if not self.replay_buffers:
                return np.empty(0)
            if policy_id is None and len(self.replay_buffers) == 1:
                (policy_id,) = self.replay_buffers
            return self._policy_buffer(policy_id)._table.selector.priorities()

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """Timings, and figures for each policy under ``policy_<id>``."""
        with self._guard.lock:
            stats: dict[str, Any] = super().stats(debug)
        return stats

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of `state`; of more than fit, the newest.

        The state of RLlib's own batch buffers is accepted too. The buffer keeps its own
        options. If the state is refused, nothing changes.
        """
        if isinstance(state, Mapping) and is_rllibs(state):
            with reading("RLlib's state"):
                self._adopt(self._converted(state))
        else:
            super().set_state(state)

    def _converted(self, state: Mapping[str, Any]) -> Dump:
        """RLlib's state as a dump of ours."""
        policies, fresh, storage = [], {}, self._options.new_storage(self._guard)
        for key, node in state["replay_buffers"].items():
            target = self._new_policy_buffer(key, storage)
            for items, priority in stored_items(key, node, self._options, storage.warn):
                target._table.add(self._weighted(key, items, priority, target._prioritized))
            target._sampled = int(node["sampled_count"])
            dump = target._dump()
            dump["table"]["selector"]["largest"] = float(node.get("max_priority", 1.0))
            pending, tail = (
                state.get("last_added_batches", {}).get(key, ()),
                target._table.selector.tail,
            )
            if len(target):
                policies.append(dump)
                fresh[key] = [tail - len(pending)] if pending else []
        with self._guard.lock:
            theirs = {"num_added": state["num_added"], "last_added_batches": fresh}
            return self._whole_dump() | theirs | {"policies": policies, "frames": storage.dump()}

    @contextlib.contextmanager
    def _drawing_for(self, policies: Collection[Hashable]) -> Iterator[None]:
        """Within the block, samples have only the rows of `policies`."""
        self._shared.wanted = policies
        try:
            yield
        finally:
            self._shared.wanted = None

    def _discard(self, policy_id: Hashable) -> None:
        """Drop the table of a policy that is gone. No other policy's rows would evict its own."""
        with self._guard:
            if (source := self.replay_buffers.pop(policy_id, None)) is not None:
                source._table.release()

    def _pick(self, source: PolicyBuffer, number: int, beta: float) -> Picks | None:
        """The items that one table gives to a sample, if it has any to give."""
        return source._draw(number, beta) if len(source._table) else None

    def _new_policy_buffer(
        self, key: Hashable, storage: ColumnFactory | None = None
    ) -> PolicyBuffer:
        storage = storage or self._storage_rules
        return PolicyBuffer(key, self._options, storage, self._shared)

    def _policy_buffer(self, policy_id: Hashable) -> PolicyBuffer:
        """The table that holds a policy's rows."""
        if (found := self.replay_buffers.get(policy_id)) is not None:
            return found
        known = list(self.replay_buffers)
        if self._options.lockstep and known:
            shared = self.replay_buffers[ALL_POLICIES]
            if shared._table.row_selector(policy_id) is not None:
                return shared
            known = [*shared._table.groups, *shared._table.retired]
        raise ValueError(f"unknown {label(policy_id)}; the known policies are {known}")

    def _add_lockstep(self, fragments: dict[Hashable, PolicyRows], weight: Any) -> int:
        settings = self._options
        if isinstance(weight, Mapping):
            raise ValueError("weight must be one number in lockstep mode, got a dict")
        whole = settings.storage_unit == "fragments"
        limit = 2**62 if whole else settings.replay_sequence_length
        prioritized = settings.priority_rule is not None
        items = cut_lockstep(fragments, limit, prioritized, self._storage_rules.warn)
        if (target := self.replay_buffers.get(ALL_POLICIES)) is None:
            target = self._new_policy_buffer(ALL_POLICIES)
        before = target._table.clock.tail
        staged = target._table.stage(self._weighted(ALL_POLICIES, items, weight, prioritized))
        self._watch_lengths(items.number if items.steps is None else int(items.steps.sum()))
        target._table.commit(staged)
        target._table.tidy(staged)
        self.replay_buffers[ALL_POLICIES] = target
        return target._table.clock.tail - before

    def _add_steps(self, fragments: dict[Hashable, PolicyRows]) -> bool:
        """Store single steps of one known policy, which need no cutting, if that is what came."""
        if len(fragments) > 1 or not self._options.single_steps:
            return False
        ((policy_id, fragment),) = fragments.items()
        target, data, priorities = self.replay_buffers.get(policy_id), fragment.data, None
        if target is None or BEGINS in data:
            return False
        if target._prioritized:
            try:
                priorities = row_weights(fragment)
            except ValueError as error:
                raise located(label(policy_id), error) from None
            _drop_sample_columns(data)
        target._table.add_rows(policy_id, data, fragment.rows, priorities)
        return True

    def _add_independent(self, fragments: dict[Hashable, PolicyRows], weight: Any) -> None:
        settings, rules = self._options, self._storage_rules
        if not self.replay_buffers:
            rules.check_room(self.capacity, [fragment.data for fragment in fragments.values()])
        plans = []
        for policy_id, fragment in fragments.items():
            if (target := self.replay_buffers.get(policy_id)) is None:
                target = self._new_policy_buffer(policy_id)
            progress = None
            try:
                if settings.storage_unit == "episodes":
                    progress, items = self._whole_episodes(target, fragment)
                else:
                    items = cut(policy_id, fragment, settings, rules.warn)
            except ValueError as error:
                raise located(label(policy_id), error) from None
            items = self._weighted(policy_id, items, weight, target._prioritized)
            plans.append((target, progress, target._table.stage(items)))
        if settings.replay_sequence_length > 1:
            self._watch_lengths(max(fragment.rows for fragment in fragments.values()))
        for target, progress, staged in plans:
            target._table.commit(staged)
            if progress is not None:
                target._unfinished.commit(progress)
            self.replay_buffers[target._key] = target

    def _whole_episodes(self, target: PolicyBuffer, fragment: PolicyRows) -> tuple[Progress, Items]:
        if target._prioritized:
            row_weights(fragment)  # Refuse bad weights now, not when the episode ends.
        progress = target._unfinished.stage(fragment, self._storage_rules.warn)
        finished = progress.finished
        lengths = np.array([rows for _, rows in finished], np.int64)
        # With no episode finished, the table still checks the columns.
        data = concatenate([*finished, (select(fragment.data, slice(0)), 0)])
        whole = PolicyRows(data, int(lengths.sum()))
        return progress, as_items(target._key, whole, lengths, self._options)

    def _weighted(self, key: Hashable, items: Items, weight: Any, prioritized: bool) -> Items:
        """Apply `add`'s `weight`."""
        if not prioritized:
            return items
        for part in items.parts.values():
            _drop_sample_columns(part.data)
        if weight is None:
            return items
        try:
            priority = given_weight(weight, key)
        except ValueError as error:
            raise located(label(key), error) from None
        if priority is None:
            return items
        return items._replace(priorities=np.full(items.number, priority))

    def _watch_lengths(self, longest: int) -> None:
        length = self._options.replay_sequence_length
        short = longest < length and self._options.storage_unit in ("timesteps", "sequences")
        self._short_fragments = self._short_fragments + 1 if short else 0
        if self._short_fragments == _SHORT_FRAGMENTS:
            self._storage_rules.warn(
                "short",
                f"Batches keep arriving with fewer steps than replay_sequence_length, {length}. "
                f"No item spans two batches: set rollout_fragment_length to at least {length}.",
            )

    def _dump(self) -> Dump:
        policies = [buffer._dump() for buffer in self.replay_buffers.values()]
        frames = self._storage_rules.dump()
        return {"num_added": self._num_added, "policies": policies, "frames": frames}

    def _restore(self, dump: Dump) -> Callable[[], None]:
        if "policies" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of a batch buffer")
        theirs, ours = dump["options"], self._settings
        same = ["replay_mode"]
        if "sequences" in (theirs["storage_unit"], ours["storage_unit"]):
            same += ["storage_unit", "replay_sequence_length", "replay_burn_in"]
        for name in same:
            if theirs[name] != ours[name]:
                raise ValueError(f"it has {name}={theirs[name]!r}, expected {ours[name]!r}")
        buffers, num_added, storage = (
            {},
            int(dump["num_added"]),
            self._options.new_storage(self._guard),
        )
        with storage.restoring(dump["frames"]):
            for node in dump["policies"]:
                buffers[node["key"]] = self._new_policy_buffer(node["key"], storage)
                try:
                    buffers[node["key"]]._restore(node)
                except ValueError as error:
                    raise located(label(node["key"]), error) from error

        def adopt() -> None:
            self.replay_buffers, self._num_added, self._storage_rules = buffers, num_added, storage

        return adopt


def _drop_sample_columns(data: Data) -> None:
    """Prioritized samples get fresh weights and ids, so none are stored."""
    data.pop("weights", None)
    data.pop("batch_indexes", None)
