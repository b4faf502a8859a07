"""What `StepReplay` and the episode buffers hold alike: trajectories and demonstrations."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from .core import (
    STATE,
    Array,
    Data,
    Dump,
    Hindsight,
    Mixture,
    Part,
    Query,
    Sample,
    Store,
    Trajectories,
    nests,
    options,
)
from .datasets import importing, transaction
from .datasets.contents import (
    Contents,
    ModuleRows,
    end_flags,
    have_same_steps,
    step_contents,
    step_rows,
)
from .datasets.cutting import FlatRuns
from .datasets.dataset import Actions
from .datasets.exporting import ExportingBackend
from .datasets.reader import Block, translated
from .datasets.request import Request

DEMONSTRATION_SHARE = 0.25

Agents = list[Hashable] | dict[Hashable, list[Hashable]] | None
"""One list of agents, lists by the name of their team, or None for a sample with no agent axis."""


@dataclass(frozen=True)
class TrajectorySettings(options.Storage):
    """Checked options, under their constructor names."""

    capacity: int
    alpha: float
    beta: options.Schedule
    eps: float
    demonstration_share: options.Schedule


class Holder(Store, Protocol):
    """A store of episodes that says what it holds: `Trajectories`, or a set of shards."""

    @property
    def held_groups(self) -> Collection[Hashable]: ...
    @property
    def known_groups(self) -> Collection[Hashable]: ...
    @property
    def held_agents(self) -> Collection[Hashable]: ...
    @property
    def spaces(self) -> dict[Hashable, tuple[Any, Any]]: ...
    @property
    def steps_added(self) -> int: ...


S = TypeVar("S", bound=TrajectorySettings)


class TrajectoryBackend(ExportingBackend, Generic[S]):
    """A backend with `trajectories`, and perhaps `demonstrations`. `store` draws from both."""

    store: Store
    holders: Sequence[Holder]
    """What `store` draws from: the `sources`, except within `drawing_from`."""
    _agents: list[Hashable] | None = None
    """All agents, in a buffer that is told them beforehand."""
    _has_rllib_actions = False
    _joint_columns: tuple[str, ...] = ("*",)

    def __init__(self, kind: type, settings: S, seed: Any, hindsight: Any) -> None:
        super().__init__(kind, asdict(settings), seed)
        self.settings, self.hindsight = settings, Hindsight.parse(hindsight)
        if self.hindsight is not None:
            self.functions["hindsight"] = self.hindsight._asdict()
        self._hold(self._new_trajectories(None), None)

    # Sampling and updating.

    @contextlib.contextmanager
    def drawing_from(self, holder: Holder) -> Iterator[None]:
        """Within the block, sample and update `holder` in the place of our own steps."""
        before = self.store, self.holders
        try:
            self.store, self.holders = holder, [holder]
            yield
        finally:
            self.store, self.holders = before

    def sample_joint(self, count: int, query: Query, agents: Any, beta: Any) -> Data:
        """A joint sample as users get it. `agents` and `beta` are still unchecked."""
        learner = self.for_learner.query
        with self.guard:  # An interrupt must not leave the index of episodes half refreshed.
            query, beta = self._with_hindsight(query), self.beta(beta)
            self._check_joint()
            agents = self._slots(parse_agents(agents))
            query = self._joint(query._replace(placement=(learner or query).placement), agents)
            sample = self.store.sample(self.rng, count, beta, query)
            if not sample.parts:
                raise ValueError("no finished episode is wholly held yet; wait, or give a length")
            if self.trajectories.table.rule and count:
                receipt = sample.receipt(*dict(query.teams))
                receipt = receipt if agents else receipt._replace(alive=None)
                self.history.note(receipt, given_ids=sample.ids)
            columns = self._columns(sample, agents, learner is not None)
            if self.demonstrations is not None:
                columns["is_demonstration"] = Mixture.sources_of(sample.ids) > 0
        return columns

    def update_joint(self, ids: Any, errors: Any) -> None:
        with self.guard:
            self.store.stage_update(self.history.joint_update(ids, errors))()

    def is_mostly_whole(self) -> bool:
        """Whether whole episodes have most of the steps that were added and are held."""
        with self.guard:
            self._check_joint()
            return 2 * self.trajectories.episodes.whole_steps() > len(self.trajectories.table)

    def has_whole_episode(self) -> bool:
        """Whether sequences can be drawn without a length. It warns if they miss most steps."""
        with self.guard:
            if not self.is_mostly_whole() and self.trajectories.table.ids.start:
                self.warn(
                    "no whole episode",
                    "The buffer is full, but most of its steps are in no whole episode, and so "
                    "are not sampled. Raise its capacity, or set burn_in_len to sample windows.",
                )
            return any(source.mass(Query(window="episode")).items for source in self.sources)

    # Data in and out.

    def add_dataset(self, request: Request) -> None:
        with request.reader(self._agents, self.settings.storage_dir) as reader:

            def blocks() -> Iterator[Block]:
                return translated(reader.blocks(), self._translator())

            added = transaction.add_whole(self, blocks, self.settings.storage_dir)
        if added > (most := self.settings.capacity):
            warnings.warn(
                f"The data set has {added:,} env steps, so only its last {most:,} are held.",
                stacklevel=3,
            )

    def demonstrate(
        self, given: Any, fit: Callable[[FlatRuns, Actions], FlatRuns] | None = None
    ) -> None:
        """Hold a data set as demonstrations. `fit` is told the scale of its actions."""
        if given is None:
            return
        request, translate = Request.of_demonstrations(given), self._translator()
        if request.actions is not None and fit is None:
            problem = "has no effect outside our algorithms, so actions are stored as they are."
            self.warn("actions", f"The key 'actions' of demonstrations {problem}")
        with request.reader(self._agents, self.settings.storage_dir) as reader:
            demonstrations, actions = self._new_trajectories(max(1, reader.rows)), reader.actions
            blocks = translated(reader.blocks(), translate)
            for block in translated(blocks, lambda runs: fit(runs, actions)) if fit else blocks:
                self.store_block(demonstrations, block)
            if not len(demonstrations.table):
                raise ValueError("it has no steps that this buffer stores, so no demonstrations")
        with self.guard:
            self._hold(self.trajectories, demonstrations)

    def replace_trajectories(self, dump: Dump) -> None:
        trajectories = self._new_trajectories(None)
        trajectories.restore(dump)
        self._hold(trajectories, self.demonstrations)

    @contextlib.contextmanager
    def keeping_demonstrations(self) -> Iterator[None]:
        """Keep our demonstrations through a restore in the block, if the saved ones differ.

        If they have the same steps, the saved ones are taken, since they bring their priorities.
        """
        before = self.demonstrations
        yield
        with self.guard:
            if before is not None and not have_same_steps(before, self.demonstrations or before):
                self._hold(self.trajectories, before)

    def contents(self) -> Contents:
        return step_contents(self.trajectories, self._flat_rows, self._has_rllib_actions)

    def each_episode(self, read: Callable[[Trajectories, Array], Any]) -> Iterator[Any]:
        """Yield `read` of each episode's env steps. It takes the lock for one episode at a time.

        Steps that are added meanwhile are left out, and so are those that are evicted.
        """
        with self.guard.lock:
            trajectories, first = self.trajectories, self.trajectories.table.ids.start
            order, bounds = trajectories.episodes.in_order()
        for start, stop in itertools.pairwise(bounds.tolist()):
            with self.guard.lock:
                ids = order[start:stop].astype(np.int64) + first
                ids = ids[ids >= trajectories.table.ids.start]
                episode = read(trajectories, ids) if len(ids) else None
            if episode is not None:
                yield episode

    def _hold(self, trajectories: Trajectories, demonstrations: Trajectories | None) -> None:
        self.trajectories, self.demonstrations = trajectories, demonstrations
        self.sources, self.warn = [trajectories], trajectories.factory.warn
        self.store, self.holders = trajectories, self.sources
        if demonstrations is not None:
            self.sources.append(demonstrations)
            schedule = self.settings.demonstration_share

            def share() -> float:
                return options.value_at(schedule, trajectories.steps_added)

            self.store = Mixture(self.sources, trajectories.factory.schema, share)

    def _with_hindsight(self, query: Query) -> Query:
        if self.settings.demonstration_share != DEMONSTRATION_SHARE and not self.demonstrations:
            problem = "demonstration_share has no effect, since there are no demonstrations."
            self.warn("demonstration_share", problem)
        if self.hindsight is not None and query.window != "transition":
            raise ValueError("hindsight relabels transitions, so this buffer cannot give sequences")
        return query if self.hindsight is None else query._replace(hindsight=self.hindsight)

    def _joint(self, query: Query, agents: Agents) -> Query:
        teams = agents if isinstance(agents, dict) else {None: agents or [None]}
        return query._replace(
            layout="joint", teams=list(teams.items()), columns=self._joint_columns
        )

    def _columns(self, sample: Sample, agents: Agents, for_learner: bool = False) -> Data:
        """The parts of a joint sample under their public names."""
        parts = dict(sample.parts)
        state, first = parts.pop(STATE, None), next(iter(parts.values()))
        teams = {
            name: self._named(_team_columns(part, for_learner)) for name, part in parts.items()
        }
        columns: Data = {}
        only_slot = np.s_[:, :, 0] if first.has_sequences else np.s_[:, 0]
        if isinstance(agents, dict):
            for team, named in teams.items():
                for name, values in (named | {"agents": list(agents[team])}).items():
                    columns.setdefault(name, {})[team] = values
        elif agents is not None:
            columns = teams[None] | {"agents": list(agents)}
        else:
            columns = nests.select(teams[None], only_slot)
            del columns["alive"]
        if state is not None:
            columns["state"] = state.data["obs"]
            if state.following:
                columns["new_state"] = state.following["obs"]
        if first.has_sequences:
            columns["loss_mask"] = first.step_ids >= 0
        return columns | {"weights": sample.weights, "batch_indexes": sample.ids}

    def _steps_added(self) -> int:
        return self.holders[0].steps_added

    def _dump_contents(self) -> Dump:
        dump = self.trajectories.dump() | {"history": self.history.dump()}
        if self.demonstrations is not None:
            dump["demonstrations"] = self.demonstrations.dump()
        return dump | ({"had_hindsight": True} if self.hindsight else {})

    def _stage_trajectories(self, dump: Dump) -> tuple[Trajectories, Callable[[], None]]:
        """The trajectories of `dump`, and what commits it. Without demonstrations, ours stay."""
        if dump.get("had_hindsight") and self.hindsight is None:
            warnings.warn(
                "The saved buffer had hindsight, whose functions are not saved. Give hindsight=... "
                "to load or to the new buffer, or samples will not be relabelled.",
                stacklevel=2,
            )
        trajectories, demonstrations = self._new_trajectories(None), self.demonstrations
        trajectories.restore(dump)
        if saved := dump.get("demonstrations"):
            demonstrations = self._new_trajectories(int(saved["episodes"]["table"]["capacity"]))
            demonstrations.restore(saved)
        history = self.history.restored(dump["history"] if trajectories.table.rule else [])

        def commit() -> None:
            self._hold(trajectories, demonstrations)
            self.history = history

        return trajectories, commit

    # What a front supplies, or may change.

    def _new_trajectories(self, demonstration_steps: int | None) -> Trajectories:
        """Empty trajectories for the buffer's own steps, or else for so many of demonstrations."""
        raise NotImplementedError

    def _translator(self) -> Callable[[FlatRuns], FlatRuns]:
        """For one import: gives runs the front's columns and groups. It may refuse or drop some."""
        raise NotImplementedError

    def store_block(self, trajectories: Trajectories, block: Block) -> None:
        importing.store(trajectories, block, needs_chunks=False)

    def _flat_rows(self, ids: Array) -> list[ModuleRows]:
        """The rows of the env steps `ids`, as they are exported."""
        return step_rows(self.trajectories, ids)

    def _check_joint(self) -> None:
        """Refuse a buffer that cannot give a joint sample now."""
        if not any(holder.held_groups for holder in self.holders):
            raise ValueError("the buffer is empty: add steps before sampling")

    def _slots(self, asked: Agents) -> Agents:
        """The checked agents, or by default the buffer's own."""
        raise NotImplementedError

    def _named(self, data: Data) -> Data:
        """A team's stored columns under their public names."""
        return data


def parse_agents(agents: Any) -> Agents:
    if isinstance(agents, Mapping) and agents:
        return {team: agent_list([] if ids is None else ids) or [] for team, ids in agents.items()}
    return agent_list(agents)


def agent_list(agents: Any) -> list[Hashable] | None:
    """`agents` as a list of distinct ids, or None."""
    ids = options.optional_ids("agents", agents)
    if isinstance(agents, Mapping) or (ids is not None and not len(set(ids)) == len(ids) > 0):
        raise ValueError(f"agents must be a list of one or more distinct ids, got {agents!r}")
    return ids


def others_than(known: Sequence[Hashable], agents: Agents) -> list[Hashable]:
    """Those of `agents`, in any team, that are not `known`."""
    teams, known_ids = agents.values() if isinstance(agents, dict) else [agents or []], set(known)
    return [agent for team in teams for agent in team if agent not in known_ids]


def _team_columns(part: Part, for_learner: bool) -> Data:
    columns = part.data | end_flags(part.endings) | {"alive": part.alive}
    if len(part.t):
        columns["t"] = part.t
    if not part.has_sequences:
        return columns | {"new_obs": part.following["obs"], "n_step": part.lengths}
    return columns | {"acts_next": part.acts_next} if for_learner else columns
