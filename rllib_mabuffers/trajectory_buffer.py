"""What `StepReplay` and the episode buffers share: joint samples, data sets and demonstrations."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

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
    Trajectories,
    nests,
    options,
    refusals,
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
from .datasets.exporting import Exporting, ExportingBackend
from .datasets.reader import Block, translated
from .datasets.request import Request
from .tensors import checked_device, to_device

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


S = TypeVar("S", bound=TrajectorySettings)


class TrajectoryBackend(ExportingBackend, Generic[S]):
    """A backend with `trajectories`, and perhaps `demonstrations`. `store` draws from both."""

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

    def sample_joint(self, count: int, query: Query, agents: Any, beta: Any) -> Data:
        """A joint sample as users get it. `agents` and `beta` are still unchecked."""
        learner = self.for_learner.query
        with self.guard:  # An interrupt must not leave the index of episodes half refreshed.
            query, beta = self._with_hindsight(query), self.beta(beta)
            self._check_joint()
            agents = self._slots(parse_agents(agents))
            query = self._joint(query._replace(placement=(learner or query).placement), agents)
            sample = self.store.sample(self.rng, count, beta, query)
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

    def has_whole_episode(self) -> bool:
        """Whether sequences can be drawn without a length. It warns if waiting may not help."""
        with self.guard:
            self._check_joint()
            found = [source.mass(Query(window="episode")).items for source in self.sources]
            if not found[0] and self.trajectories.table.ids.start:
                self.warn(
                    "no whole episode",
                    "The buffer is full, but holds no whole episode to sample. Raise its capacity, "
                    "or sample windows.",
                )
        return any(found)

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
        self.store: Trajectories | Mixture = trajectories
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
        return self.trajectories.steps_added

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
        if not any(len(source.table) for source in self.sources):
            raise ValueError("the buffer is empty: add steps before sampling")

    def _slots(self, asked: Agents) -> Agents:
        """The checked agents, or by default the buffer's own."""
        raise NotImplementedError

    def _named(self, data: Data) -> Data:
        """A team's stored columns under their public names."""
        return data


B = TypeVar("B", bound=TrajectoryBackend[Any])


class TrajectoryBuffer(Exporting[B]):
    """A buffer of episodes. In a joint sample, slot n is always the same agent."""

    def add_dataset(self, source: Any, *, columns: Any = None, allow_pickle: bool = False) -> None:
        """Store the steps of an offline data set: all of them, or if anything fails, none.

        Args:
            source: A dict of flat arrays, a data frame, an iterable with a dict for each episode,
                or a Minari data set. Or the path of that, of an HDF5, `.npz` or Parquet file, or of
                RLlib's recordings.
            columns: The source's names for our columns, as in ``{"rewards": "next.reward"}``. A
                list stacks columns, a dict makes a Dict, and None says that there is no such one.
            allow_pickle: Read pickles too, which can run code.
        """
        self._backend.add_dataset(Request.of(source, columns, allow_pickle))

    @refusals.within_memory("batch_size")
    def sample_joint(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        agents: Any = None,
        beta: Any = None,
        device: Any = None,
    ) -> Data:
        """Draw env steps, with every agent's n-step transition from there.

        Args:
            agents: The agents in the order of their slots. Agents whose spaces differ are given
                as a dict of lists, and each per-agent column is then a dict with the same keys.
            beta: Replaces the buffer's own exponent of the importance weights.
            device: Gives torch tensors on this device, with rewards and weights as float32.

        Returns:
            `obs`, `actions`, `rewards`, `new_obs`, `terminateds`, `truncateds`, `n_step` and
            `alive`, shaped (B, N, ...), with zeros where an agent is not alive. Any `state` and
            `new_state`, shaped (B, ...). `weights` and `batch_indexes`, and the list of `agents`.
        """
        return self._sample_joint(batch_size, transition_query(n_step, gamma), agents, beta, device)

    @refusals.within_memory("batch_size, length or burn_in")
    def sample_sequences(
        self,
        batch_size: int,
        length: int | None = None,
        burn_in: int = 0,
        *,
        agents: Any = None,
        beta: Any = None,
        device: Any = None,
    ) -> Data:
        """Draw windows of T = `burn_in` + `length` env steps, or whole finished episodes.

        A window lies within one episode, and is padded with zeros at its end. The keywords are
        those of `sample_joint`.

        Returns:
            `obs`, shaped (B, T + 1, N, ...), and any `state`, shaped (B, T + 1, ...). `actions`,
            `rewards`, `terminateds`, `truncateds` and `alive`, shaped (B, T, N, ...). `loss_mask`,
            shaped (B, T), which marks the real steps past the burn-in. `weights` and
            `batch_indexes`, shaped (B,), and the list of `agents`.
        """
        length = options.optional_integer("length", length, 1, options.MOST_STEPS)
        burn_in = options.integer("burn_in", burn_in, 0, options.MOST_STEPS)
        if length is None and burn_in:
            raise ValueError("burn_in needs a length: a whole episode has no steps before it")
        query = Query(window="episode")
        if length is not None:
            query = Query(
                window="sequence", length=burn_in + length, burn_in=burn_in, placement="even"
            )
        return self._sample_joint(batch_size, query, agents, beta, device)

    def _sample_joint(self, size: Any, query: Query, agents: Any, beta: Any, device: Any) -> Data:
        count, device = options.count("batch_size", size, 0), checked_device(device)
        return to_device(self._backend.sample_joint(count, query, agents, beta), device)


def transition_query(n_step: Any, gamma: Any) -> Query:
    is_usual = type(n_step) is int and type(gamma) is float
    return (_remembered_query if is_usual else _checked_query)(n_step, gamma)


def _checked_query(n_step: Any, gamma: Any) -> Query:
    n_step = options.integer("n_step", n_step, 1, options.MOST_HORIZON)
    return Query(n_step=(n_step, n_step), gamma=options.number("gamma", gamma))


_remembered_query = functools.lru_cache(64)(_checked_query)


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
