"""What an episode buffer holds: trajectories with a group for each module."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from ..compat.chunks import OUTPUT, label
from ..compat.columns import BURN_IN, SCHEMA, STARTS_EPISODE, weights_as_priorities
from ..compat.modules import StoredModules
from ..compat.replay_options import given_weight
from ..core import (
    STATE,
    Array,
    ColumnFactory,
    Data,
    Dump,
    EpisodeChunk,
    GroupRows,
    PriorityRule,
    Trajectories,
    Window,
    WindowSample,
    is_demonstration,
    nests,
    refusals,
)
from ..datasets import importing
from ..datasets.cutting import FlatRuns
from ..joint.agents import Agents, everyone
from ..joint.backend import TrajectoryBackend
from . import data_columns
from .latest import LatestSamples
from .metrics import Metrics
from .request import Request

_WEIGHTS = OUTPUT + "weights"


class EpisodeBackend(TrajectoryBackend):
    """The contents of an episode buffer, and how they are sampled, updated and saved.

    Its methods expect the caller to hold `guard` or `guard.lock`.
    """

    _is_for_rllib = True

    def __init__(
        self, kind: type, settings: Mapping[str, Any], seed: Any, hindsight: Any, prioritized: bool
    ) -> None:
        self._prioritized = prioritized
        super().__init__(kind, settings, seed, hindsight)
        self.stored = StoredModules.parse(settings)
        self.metrics = Metrics(self.trajectories)
        self.latest = LatestSamples()
        self.samples = 0
        self._checked_spaces: set[Hashable] = set()
        self._wanted: Collection[Hashable] | None = None
        self.stack = 1

    def add(self, chunks: list[EpisodeChunk], weight: Any) -> None:
        def priorities(module: Hashable, rows: GroupRows) -> Array | None:
            if weight is not None and (given := given_weight(weight, module)) is not None:
                return np.full(rows.rows, given)
            weights = rows.data.get(_WEIGHTS) if self._prioritized else None
            usable = weights is not None and np.shape(weights) == (rows.rows,)
            return weights_as_priorities(weights) if usable else None

        trajectories = self.trajectories
        if self.stored.store_others_as is not None:
            self._check_spaces(chunks)
        trajectories.add(self.stored.rehomed(chunks), priorities, self._warn_of_unended)
        if not trajectories.known_groups:
            self.stored.warn_if_none_came(trajectories.steps_added, trajectories.factory.warn)

    @contextlib.contextmanager
    def sampling_for_learner(self, modules: Collection[Hashable], stack: int) -> Iterator[None]:
        """Within the block, a sample that names no modules has only the rows of `modules`.

        Its observations are stacks of `stack` stored ones, and its sequences are tiled and flagged
        for our learners, whose errors come back in order. Other threads wait until the block ends.
        """
        with self.guard.lock:
            self._wanted, self.stack = modules, stack
            try:
                yield
            finally:
                self._wanted, self.stack = None, 1

    def sample(self, request: Request, num_learners: int) -> dict[Hashable, WindowSample]:
        sources = self.sources
        window = self.with_hindsight(request.window, request.window.length > 0)
        is_ours = self._wanted is not None
        window = window._replace(stack=self.stack, tiled=is_ours and window.length > 0)
        for module in request.modules or ():
            self.check_known(module)
        modules = self._wanted if request.modules is None else request.modules
        beta = self.beta(request.beta)
        samples, own = sources.sample(self.rng, request.count, beta, window, modules)
        for sample in samples.values():
            if request.ids:
                agents = nests.objects(sources.agents(sample.owners))
                _add_outputs(sample, window, agent_id=agents, t=sample.t, eps_id=sample.episodes)
            if sources.shown is not None:
                _add_outputs(sample, window, is_demonstration=is_demonstration(sample.ids))
            if window.tiled:
                _flag_steps(sample, window)
        self.metrics.count(own)
        self.samples += 1
        if self._prioritized:
            self.latest.note(samples, window, 1 if is_ours else num_learners, sources.spaces)
        return samples

    def update(self, updates: Mapping[Hashable, Any]) -> None:
        """Set priorities from ``{module: (ids, errors)}``. An id of -1 marks padding."""
        by_module = {}
        for module, update in updates.items():
            if not (isinstance(update, tuple | list) and len(update) == 2):
                raise ValueError(f"{label(module)}: expected (batch_indexes, td_errors)")
            by_module[self.meant_by(module)] = update
        self.sources.update(by_module, lambda ids: ids != -1)

    def update_latest(self, module: Hashable, errors: Any) -> None:
        """Set priorities from the errors on a module's latest sample."""
        meant, table = self.meant_by(module), self.trajectories.table
        module = next(iter(self.latest.by_module), meant) if module is None else module
        try:
            errors = nests.as_array(errors)
            forgotten = module not in self.latest.by_module and table.knows(module)
            if forgotten and not table.positions(module):
                # The sample's ids are forgotten, since all the module's rows have been evicted.
                # Id 0 is evicted too, so it makes these errors count as dropped updates.
                update = np.zeros(len(np.atleast_1d(errors)), np.int64), errors
            else:
                update = self.latest.with_ids(module, errors)
        except ValueError as error:
            raise refusals.located(label(module), error) from None
        self.update({module: update})

    def meant_by(self, module: Hashable) -> Hashable:
        """The checked `module`. None means the first, where there is just one set of priorities."""
        if module is None:
            known = self.sources.known_groups
            if self.options["replay_mode"] == "synchronized" or len(known) < 2:
                return next(iter(known), None)
        self.check_known(module)
        return module

    def check_known(self, module: Hashable) -> None:
        """Refuse a module that has never had rows, unless no module has."""
        if not self.sources.knows(module) and (known := self.sources.known_groups):
            raise ValueError(f"unknown {label(module)}; the known modules are {known}")

    def check_synchronized(self) -> None:
        if self.options["replay_mode"] != "synchronized":
            raise ValueError("joint samples need a buffer with replay_mode='synchronized'")

    def _prepare_joint(self, sequences: bool) -> None:
        self.check_synchronized()
        super()._prepare_joint(True)  # Transitions need the index too, to tell turn-based data.

    def _slots(self, asked: Agents) -> Agents:
        held = self.sources.held_agents
        if absent := [agent for agent in everyone(asked) if agent not in held]:
            problem = f"No step of the agents {absent} is held, so their slots are empty."
            self.trajectories.factory.warn("absent agents", problem)
        if asked:
            return asked
        try:
            return sorted(held)  # type: ignore[type-var]
        except TypeError:
            return sorted(held, key=repr)

    def _reads(self, column: str) -> bool:
        return column.startswith(OUTPUT) and bool(self.options["include_extra_model_outputs"])

    def _named(self, data: Data) -> Data:
        named = data_columns.public_names(data)
        if (key := self.options["state_key"]) is not None:
            for name in ("obs", "new_obs"):
                if isinstance(named.get(name), dict):
                    named[name].pop(key, None)
        return named

    def _imported(self, runs: FlatRuns) -> FlatRuns:
        return data_columns.imported(runs, self.stored, self.options["state_key"])

    def _exported(self, table: Data) -> Data:
        return data_columns.public_names(table)

    def _store(self, trajectories: Trajectories, block: list[FlatRuns]) -> None:
        importing.store(trajectories, block, needs_chunks=self.options["state_key"] is not None)

    def _new_trajectories(self) -> Trajectories:
        return self._new_demonstrations(self.options["capacity"])

    def _new_demonstrations(self, capacity: int) -> Trajectories:
        given = self.options
        rule = PriorityRule(given["alpha"], given["eps"]) if self._prioritized else None
        factory = ColumnFactory.of(SCHEMA, given, self.guard)
        synchronized = given["replay_mode"] == "synchronized"
        return Trajectories(
            capacity, factory, _label, rule, synchronized, state_key=given["state_key"]
        )

    def _check_spaces(self, chunks: list[EpisodeChunk]) -> None:
        """Check, once for each module stored as `store_others_as`, that it has the same spaces."""
        home = self.stored.store_others_as
        expected = self.trajectories.spaces.get(home)
        for steps in (steps for chunk in chunks for steps in chunk.agents):
            if self.stored.home_of(steps.group) == home and steps.group not in self._checked_spaces:
                expected = expected or steps.spaces
                self.stored.check_spaces(steps.group, steps.spaces, expected)
                self._checked_spaces.add(steps.group)

    def _warn_of_unended(self, agents: list[Hashable]) -> None:
        self.trajectories.factory.warn(
            "endings",
            f"An episode ended without a last step for the agents {agents}. RLlib can drop "
            "that step and its reward if the env gives an agent no final observation: return "
            "one for every agent that ends, or set batch_mode='complete_episodes'.",
        )

    def _dump_contents(self) -> Dump:
        table, dump = self.trajectories.table, super()._dump_contents()
        dump["sampled"] = [self.samples, table.sampled_steps, dict(table.sampled_rows)]
        if self._prioritized:
            dump |= {"latest": self.latest.dump(), "reports": table.dump_pending_errors()}
        return dump

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if "episodes" not in dump:
            raise ValueError(f"it is the state of a {dump['class']}, not of an episode buffer")
        for name in ("replay_mode", "state_key"):
            if (theirs := dump["options"].get(name)) != self.options[name]:
                raise ValueError(f"it has {name}={theirs!r}, expected {self.options[name]!r}")
        (trajectories, shown), latest = self._restored(dump), LatestSamples()
        table, (samples, steps, by_module) = trajectories.table, dump["sampled"]
        samples, table.sampled_steps, table.sampled_rows = (
            int(samples),
            int(steps),
            Counter(by_module),
        )
        if self._prioritized:
            latest.restore(dump.get("latest", []))
            table.restore_pending_errors(dump.get("reports", []))
        metrics = Metrics(trajectories)

        def commit() -> None:
            self._hold(trajectories, shown)
            self.metrics = metrics
            self.latest, self.samples, self._checked_spaces = latest, samples, set()

        return commit


def _label(group: Hashable) -> str:
    return "the state" if group == STATE else label(group)


def _flag_steps(sample: WindowSample, window: Window) -> None:
    """Mark the burn-in and the episodes' first steps, as extra model outputs of the sequences."""
    offsets = np.arange(sample.data["rewards"].shape[1]) - window.lookback
    assert sample.burn_ins is not None
    sample.data[OUTPUT + BURN_IN] = offsets < sample.burn_ins[:, None]
    sample.data[OUTPUT + STARTS_EPISODE] = sample.t[:, None] + offsets == 0


def _add_outputs(sample: WindowSample, window: Window, **by_entry: Array) -> None:
    """Give each step of `sample` its entry's values as extra model outputs. `t` counts on."""
    if not window.length:
        sample.data.update({OUTPUT + name: values.copy() for name, values in by_entry.items()})
    if grids := sample.data if window.length else sample.earlier:
        width = grids["rewards"].shape[1]
        grids |= {OUTPUT + name: own[:, None].repeat(width, 1) for name, own in by_entry.items()}
        if "t" in by_entry:
            grids[OUTPUT + "t"] += np.arange(width) - window.lookback
