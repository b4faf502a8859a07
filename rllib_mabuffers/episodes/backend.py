"""What an episode buffer holds: trajectories with a group for each module."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..compat.chunks import OUTPUT, STATE_OUT, label
from ..compat.columns import BURN_IN, SCHEMA, STARTS_EPISODE, weights_as_priorities
from ..compat.learners import dealt_receipts
from ..compat.modules import StoredModules
from ..compat.replay_options import given_weight
from ..core import (
    STATE,
    Array,
    ColumnFactory,
    Data,
    Dump,
    GroupRows,
    Mixture,
    Part,
    Query,
    Receipt,
    Sample,
    Trajectories,
    chunks,
    nests,
    prioritization,
    refusals,
)
from ..datasets import importing
from ..datasets.contents import ModuleRows
from ..datasets.cutting import FlatRuns
from ..datasets.reader import Block
from ..trajectory_backend import Agents, TrajectoryBackend, others_than
from . import data_columns
from .metrics import Metrics
from .request import EpisodeSettings, Request

_WEIGHTS = OUTPUT + "weights"

Samples = dict[Hashable, Sample]
"""For each module, the sample that has its part. Synchronized modules share one."""


class EpisodeBackend(TrajectoryBackend[EpisodeSettings]):
    """The contents of an episode buffer, and how they are sampled, updated and saved.

    The methods that this class adds expect the caller to hold `guard` or `guard.lock`, unless they
    say otherwise.
    """

    _has_rllib_actions = True

    def __init__(
        self, kind: type, settings: EpisodeSettings, seed: Any, hindsight: Any, prioritized: bool
    ) -> None:
        self._prioritized = prioritized
        super().__init__(kind, settings, seed, hindsight)
        self.stored = StoredModules(settings.modules_to_store, settings.store_others_as)
        self.metrics = Metrics(self.trajectories)
        self.samples = 0
        self._checked_spaces: set[Hashable] = set()
        self._joint_columns = (OUTPUT + "*",) * settings.include_extra_model_outputs

    @property
    def spaces(self) -> Mapping[Hashable, tuple[Any, Any]]:
        """The spaces of each group that has rows or demonstrations."""
        spaces = self.holders[0].spaces
        return spaces if self.demonstrations is None else self.demonstrations.spaces | spaces

    def modules_of_agents(self) -> dict[Hashable, list[Hashable]]:
        """The modules that each agent with rows has had. It takes the lock itself."""
        modules: dict[Hashable, dict[Hashable, None]] = {}
        with self.guard.lock:
            for source in self.sources:
                for agent in source.held_agents:
                    modules.setdefault(agent, {}).update(dict.fromkeys(source.groups_of(agent)))
        return {agent: list(found) for agent, found in modules.items()}

    def add(self, episodes: list[chunks.EpisodeChunk], weight: Any) -> None:
        def priorities_of(module: Hashable, rows: GroupRows) -> Array | None:
            if weight is not None and (given := given_weight(weight, module)) is not None:
                return np.full(rows.rows, given)
            is_wanted = self._prioritized and rows.priorities is None
            weights = rows.data.get(_WEIGHTS) if is_wanted else None
            usable = weights is not None and np.shape(weights) == (rows.rows,)
            return weights_as_priorities(weights) if usable else None

        trajectories = self.trajectories
        if self.stored.store_others_as is not None:
            self._check_spaces(episodes)
        episodes = self.stored.rehomed(episodes)
        trajectories.chunk_writer.add(episodes, priorities_of, self._warn_of_unended)
        if not trajectories.known_groups:
            self.stored.warn_if_none_came(trajectories.steps_added, self.warn)

    def sample(self, request: Request, num_learners: int) -> Samples:
        """Our own learners get flagged sequences, and send their errors back in order."""
        query, learner = self._with_hindsight(request.query), self.for_learner.query
        for module in query.groups or ():
            self._check_known(module)
        if learner is not None:
            groups = learner.groups if query.groups is None else query.groups
            query = query._replace(groups=groups, stack=learner.stack, placement=learner.placement)
        samples = self._drawn(request.count, self.beta(request.beta), query)
        parts = {module: sample.parts[module] for module, sample in samples.items()}
        for part in parts.values():
            if request.ids:
                _add_outputs(part, query, agent_id=part.agents, t=part.t, eps_id=part.episodes)
            if self.demonstrations is not None:
                _add_outputs(part, query, is_demonstration=Mixture.sources_of(part.ids) > 0)
            if learner is not None and part.has_sequences:
                _flag_steps(part, query)
        self.metrics.count(parts, self.demonstrations is not None)
        self.samples += 1
        if self._prioritized:
            receipts = {m: sample.receipt(m, width=query.width) for m, sample in samples.items()}
            if learner is None and num_learners > 1:
                receipts = dealt_receipts(receipts, num_learners)
            self.history.keep_groups(self.spaces)
            for module, receipt in receipts.items():
                self.history.note(receipt, module)
        return samples

    def sample_columns(self, request: Request) -> Samples:
        """As `sample`, for `to_batch`. Of a sequence's states, a learner needs only the first."""
        if (query := request.query).window == "sequence":
            if (learner := self.for_learner.query) is not None:
                columns = tuple(name for name in query.columns if name != STATE_OUT)
                query = query._replace(columns=columns, is_trimmed=learner.is_trimmed)
            request.query = query._replace(leading=(STATE_OUT,))
        return self.sample(request, 1)

    def update(self, updates: Mapping[Hashable, Any]) -> None:
        """Set priorities from ``{module: (ids, errors)}``. An id of -1 marks padding."""
        by_module = {}
        for module, update in updates.items():
            key = self.meant_by(module)
            try:
                if not (isinstance(update, tuple | list) and len(update) == 2):
                    raise ValueError("expected (batch_indexes, td_errors)")
                by_module[key] = self.history.group_update(key, update)
            except ValueError as error:
                raise refusals.located(label(module), error) from None
        self.store.stage_update(by_module)()

    def update_latest(self, module: Hashable, errors: Any) -> None:
        """Set priorities from the errors on a module's latest sample."""
        meant, table = self.meant_by(module), self.trajectories.table
        module = next(iter(self.history.sampled_groups()), meant) if module is None else module
        try:
            if (receipt := self.history.latest(module)) is None:
                if not table.knows(module) or table.positions(module):
                    raise ValueError("there is no sample to update; call sample first")
                # The sample's ids are forgotten, since all the module's rows have been evicted.
                # Id 0 is evicted too, so it makes these errors count as dropped updates.
                receipt = Receipt(np.zeros(len(np.atleast_1d(nests.as_array(errors))), np.int64))
            update = receipt.update(prioritization.update_arrays((receipt.ids, errors))[1])
        except ValueError as error:
            raise refusals.located(label(module), error) from None
        self.store.stage_update({module: update})()

    def meant_by(self, module: Hashable) -> Hashable:
        """The checked `module`. None means the first, where there is just one set of priorities."""
        if module is None:
            known = self._known_modules()
            if self.trajectories.synchronized or len(known) < 2:
                return next(iter(known), None)
        self._check_known(module)
        return module

    def check_synchronized(self) -> None:
        if not self.trajectories.synchronized:
            raise ValueError("joint samples need a buffer with replay_mode='synchronized'")

    def _drawn(self, count: int, beta: float, query: Query) -> Samples:
        """One sample for all modules if the layout is "steps", or else one for each."""
        if query.layout == "steps":
            sample = self.store.sample(self.rng, count, beta, query)
            return _by_module(sample)
        samples: Samples = {}
        for module in dict.fromkeys(m for holder in self.holders for m in holder.held_groups):
            if query.groups is None or module in query.groups:
                sample = self.store.sample(self.rng, count, beta, query._replace(groups=[module]))
                samples |= _by_module(sample)
        for source in self.sources:  # RLlib counts the steps asked for once, not for each module.
            source.table.count_sample(count * bool(samples))
        return samples

    def _known_modules(self) -> list[Hashable]:
        return list(dict.fromkeys(m for holder in self.holders for m in holder.known_groups))

    def _check_known(self, module: Hashable) -> None:
        """Refuse a module that has never had rows, unless no module has."""
        if module not in self.trajectories.known_groups and not self.history.latest(module):
            known = self._known_modules()
            if known and module not in known:
                raise ValueError(f"unknown {label(module)}; the known modules are {known}")

    def _check_joint(self) -> None:
        self.check_synchronized()
        super()._check_joint()
        for source in self.sources:
            source.episodes.refresh()  # It refuses turn-based data, also for transitions.

    def _slots(self, asked: Agents) -> Agents:
        held = list(dict.fromkeys(a for holder in self.holders for a in holder.held_agents))
        if absent := others_than(held, asked):
            problem = f"No step of the agents {absent} is held, so their slots are empty."
            self.warn("absent agents", problem)
        if asked:
            return asked
        try:
            return sorted(held)  # type: ignore[type-var]
        except TypeError:
            return sorted(held, key=repr)

    def _named(self, data: Data) -> Data:
        named = data_columns.public_names(data)
        if (key := self.settings.state_key) is not None:
            for name in ("obs", "new_obs"):
                if isinstance(named.get(name), dict):
                    named[name].pop(key, None)
        return named

    def _translator(self) -> Callable[[FlatRuns], FlatRuns]:
        return lambda runs: data_columns.imported(runs, self.stored, self.settings.state_key)

    def _flat_rows(self, ids: Array) -> list[ModuleRows]:
        found = super()._flat_rows(ids)
        return [rows._replace(table=data_columns.public_names(rows.table)) for rows in found]

    def store_block(self, trajectories: Trajectories, block: Block) -> None:
        importing.store(trajectories, block, needs_chunks=self.settings.state_key is not None)

    def _new_trajectories(self, demonstration_steps: int | None) -> Trajectories:
        settings = self.settings
        return Trajectories(
            demonstration_steps or settings.capacity,
            ColumnFactory.of(SCHEMA, settings, self.guard),
            group_label,
            prioritization.PriorityRule(settings.alpha, settings.eps)
            if self._prioritized
            else None,
            synchronized=settings.replay_mode == "synchronized",
            state_key=settings.state_key,
        )

    def _check_spaces(self, episodes: list[chunks.EpisodeChunk]) -> None:
        """Check, once for each module stored as `store_others_as`, that it has the same spaces."""
        home = self.stored.store_others_as
        expected = self.trajectories.spaces.get(home)
        for steps in (steps for chunk in episodes for steps in chunk.agents):
            if self.stored.home_of(steps.group) == home and steps.group not in self._checked_spaces:
                expected = expected or steps.spaces
                self.stored.check_spaces(steps.group, steps.spaces, expected)
                self._checked_spaces.add(steps.group)

    def _warn_of_unended(self, agents: list[Hashable]) -> None:
        self.warn(
            "endings",
            f"An episode ended without a last step for the agents {agents}. RLlib can drop "
            "that step and its reward if the env gives an agent no final observation: return "
            "one for every agent that ends, or set batch_mode='complete_episodes'.",
        )

    def _dump_contents(self) -> Dump:
        table = self.trajectories.table
        sampled = [self.samples, table.sampled_steps, dict(table.sampled_rows)]
        return super()._dump_contents() | {"sampled": sampled}

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if "episodes" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of an episode buffer")
        for name in ("replay_mode", "state_key"):
            if (theirs := dump["options"].get(name)) != self.options[name]:
                raise ValueError(f"it has {name}={theirs!r}, expected {self.options[name]!r}")
        trajectories, hold = self._stage_trajectories(dump)
        table, (samples, steps, by_module) = trajectories.table, dump["sampled"]
        table.sampled_steps, table.sampled_rows = int(steps), Counter(by_module)
        samples, metrics = int(samples), Metrics(trajectories)

        def commit() -> None:
            hold()
            self.metrics, self.samples, self._checked_spaces = metrics, samples, set()

        return commit


def _by_module(sample: Sample) -> Samples:
    return {module: sample for module, part in sample.parts.items() if len(part.ids)}


def group_label(group: Hashable) -> str:
    return "the state" if group == STATE else label(group)


def _flag_steps(part: Part, query: Query) -> None:
    """Mark the burn-in and the episodes' first steps, as extra model outputs of the sequences."""
    offsets = np.arange(part.data["rewards"].shape[1]) - query.lookback
    burn_ins = part.lengths - (part.step_ids >= 0).sum(axis=1)
    part.data[OUTPUT + BURN_IN] = offsets < burn_ins[:, None]
    part.data[OUTPUT + STARTS_EPISODE] = part.t[:, None] + offsets == 0


def _add_outputs(part: Part, query: Query, **by_window: Array) -> None:
    """Give each step of `part` its window's values as extra model outputs. `t` counts on."""
    if not part.has_sequences:
        part.data.update({OUTPUT + name: values.copy() for name, values in by_window.items()})
    if grids := part.data if part.has_sequences else part.earlier:
        width = grids["rewards"].shape[1]
        grids |= {OUTPUT + name: v[:, None].repeat(width, 1) for name, v in by_window.items()}
        if "t" in by_window:
            grids[OUTPUT + "t"] += np.arange(width) - query.lookback
