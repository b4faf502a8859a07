"""What a `StepReplay` holds: trajectories that its envs write side by side."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ..core import (
    STATE,
    Array,
    ColumnFactory,
    Data,
    Dump,
    Mixture,
    Query,
    Receipt,
    Trajectories,
    nests,
    prioritization,
)
from ..datasets.contents import ModuleRows
from ..datasets.cutting import DEFAULT_MODULE, FlatRuns
from ..datasets.naming import FOLLOWS_RESET
from ..trajectory_backend import (
    Agents,
    TrajectoryBackend,
    TrajectorySettings,
    others_than,
    parse_agents,
)
from .adding import StepAdder
from .importing import Translator
from .turns import Turn, Turns, merged
from .values import SCHEMA

_ADDED = ("new_obs", "terminateds", "truncateds", "n_step", "weights", "batch_indexes")
_STATE_OF_A_TEAM = (
    "a data set's state was read as that of agents that move simultaneously. For turns, make the "
    "buffer with for_env, which knows of them before it reads demonstrations or a data set"
)


@dataclass(frozen=True)
class StepSettings(TrajectorySettings):
    num_envs: int | None
    agents: list[Hashable] | None
    autoreset: str | None


class StepBackend(TrajectoryBackend[StepSettings]):
    """Turns what an env returns into steps for the step writer. Its callers hold `guard` to add."""

    def __init__(self, kind: type, settings: StepSettings, seed: Any, hindsight: Any) -> None:
        self._agents = settings.agents
        super().__init__(kind, settings, seed, hindsight)
        self.adder = StepAdder(
            settings.num_envs, settings.agents, settings.autoreset, self.hindsight is not None
        )
        self._turns: Turns | None = None

    # Adding.

    def add(
        self, columns: Data, terminateds: Any, truncateds: Any,
        infos: Any, env_ids: Any, further: Data,
    ) -> None:  # fmt: skip
        if self._turns is not None:
            raise ValueError("this buffer is for a turn-based env, so use add_turn and not add")
        self.adder.add(self.trajectories, columns, terminateds, truncateds, infos, env_ids, further)

    def add_turn(self, agent: Hashable, turn: Turn) -> None:
        turns = self._turns or self._new_turns()
        turns.add(self.trajectories, agent, turn, keeps_infos=self.hindsight is not None)
        self._turns = turns

    def take_turns(self) -> None:
        """Make this a buffer for `add_turn`, as the first call of that would."""
        self._turns = self._new_turns()

    def mark_reset(self, env_ids: Any) -> None:
        self.adder.mark_reset(self.trajectories, env_ids)
        if self._turns is not None:
            self._turns = Turns(self._agents or ())

    # Sampling and updating.

    def sample(self, count: int, query: Query, agents: Any, beta: Any) -> Data:
        """One agent's transitions, without a state or demonstrations, take a direct path."""
        with self.guard.lock:
            trajectories = self.trajectories
            is_plain = self.store is trajectories and len(trajectories.runs) == 1
            if is_plain and self._agents is None and agents is None:
                data, *further = trajectories.sample_plain(
                    self.rng, count, self.beta(beta), self._with_hindsight(query)
                )
                data.update(zip(_ADDED, further, strict=True))
                if self.history.needs_receipts():
                    self.history.note(Receipt(further[-1].copy()), given_ids=further[-1])
                return data
            if self._turns is not None:
                return self._sample_turns(self._turns, count, query, agents, beta)
        return self.sample_joint(count, query, agents, beta)

    def sample_joint(self, count: int, query: Query, agents: Any, beta: Any) -> Data:
        if self._turns is not None:
            raise ValueError(
                "joint samples and sequences are for agents that move simultaneously, but these "
                "take turns. Use sample, or for sequences a MultiAgentEpisodeReplayBuffer"
            )
        sample = super().sample_joint(count, query, agents, beta)
        sample.pop("infos", None)
        return sample

    def update(self, ids: Any, errors: Any) -> None:
        if not self.settings.alpha:
            self.warn("update", "update_priorities has no effect, since alpha is 0.")
        with self.guard.lock:  # The direct path is one kernel call, which no signal interrupts.
            if self.demonstrations is None and not self.history.needs_receipts():
                self.trajectories.update_plain(ids, errors)
                return
        self.update_joint(ids, errors)

    def iter_episodes(self, agents: Any) -> Iterator[Data]:
        slots, turns = self._slots(parse_agents(agents)), self._turns
        query = Query() if turns is None else self._of_turns(Query(), agents)

        def read(trajectories: Trajectories, ids: Array) -> Data | None:
            if turns is None:
                sample = trajectories.read_steps(ids, self._joint(query, slots))
                columns = self._columns(sample, slots)
            else:
                sample = trajectories.read_steps(ids, query)
                if not any(len(part.ids) for part in sample.parts.values()):
                    return None
                columns = turns.flat(sample)
                ids = columns["env_step"] = columns["batch_indexes"].copy()
                columns["agent_id"] = nests.objects(self._agents or ())[columns["agent"]]
            del columns["weights"], columns["n_step"]
            if slots:
                columns[FOLLOWS_RESET] = trajectories.episodes.follow_resets(ids)
            return columns

        return self.each_episode(read)

    def _new_turns(self) -> Turns:
        settings = self.settings
        if settings.agents is None or settings.num_envs or settings.autoreset:
            raise ValueError(
                "a turn-based env needs a buffer with agents=[...], and no num_envs or autoreset"
            )
        if self.trajectories.step_writer.has_written:
            raise ValueError("this buffer has steps of agents that move simultaneously, not turns")
        if any(STATE in source.runs for source in self.sources):
            raise ValueError(_STATE_OF_A_TEAM)
        return Turns(settings.agents)

    def _of_turns(self, query: Query, agents: Any) -> Query:
        """`query` for the turns of `agents`, or of all. Unlike agents are refused."""
        if isinstance(asked := parse_agents(agents), dict):
            raise ValueError(f"agents must be a list, since they take turns; got {agents!r}")
        chosen = self._slots(asked) or ()
        held = [(s, {key for agent in chosen for key in s.groups_of(agent)}) for s in self.sources]
        if sum(len(groups) for _, groups in held) > 1:
            merged([(source.table.layout()[key], 0) for source, groups in held for key in groups])
        return query._replace(agents=asked)

    def _sample_turns(self, turns: Turns, count: int, query: Query, agents: Any, beta: Any) -> Data:
        query = self._of_turns(self._with_hindsight(query), agents)
        self._check_joint()
        if not self.store.mass(query).items:
            raise ValueError(f"no step of the agents {query.agents} is held")
        # Without a draw, a sample would not know its columns.
        sample = self.store.sample(self.rng, max(count, 1), self.beta(beta), query)
        columns = turns.flat(sample, self.rng)
        if self.demonstrations is not None:
            columns["is_demonstration"] = Mixture.sources_of(columns["batch_indexes"]) > 0
        return {
            n: nests.select(v, slice(count)) for n, v in columns.items() if n not in ("t", "infos")
        }

    # What a `TrajectoryBackend` needs.

    def _slots(self, asked: Agents) -> Agents:
        if unknown := asked and others_than(self._agents or (), asked):
            raise ValueError(f"unknown agents {unknown}; this buffer has agents={self._agents}")
        return asked or self._agents

    def _translator(self) -> Callable[[FlatRuns], FlatRuns]:
        return Translator(
            self.trajectories, self._agents, self.hindsight is not None, self._turns is not None
        )

    def _flat_rows(self, ids: Array) -> list[ModuleRows]:
        found = super()._flat_rows(ids)
        if state := self.trajectories.read_steps(ids, Query(layout="joint")).parts.get(STATE):
            for rows in found:
                states = state.data["obs"], state.following["obs"]
                rows.table["state"], rows.table["new_state"] = nests.select(states, rows.places)
        return found if self._agents else [rows._replace(module=DEFAULT_MODULE) for rows in found]

    def _new_trajectories(self, demonstration_steps: int | None) -> Trajectories:
        settings = self.settings
        return Trajectories(
            demonstration_steps or settings.capacity,
            ColumnFactory.of(SCHEMA, settings, self.guard),
            _label if self._agents else _single_label,
            prioritization.PriorityRule(settings.alpha, settings.eps) if settings.alpha else None,
            row_per_step=self._agents is None,
            num_envs=0 if demonstration_steps else settings.num_envs or 1,
            agents=self._agents,
        )

    def _dump_contents(self) -> Dump:
        dump = super()._dump_contents() | {"sampled": self.trajectories.table.sampled_steps}
        if self._turns is not None:
            dump["turns"] = self._turns.dump()
        return dump | self.adder.resets.dump()

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if dump["class"] != self.class_name:
            raise ValueError(f"it is the state of a {dump['class']}, not of a {self.class_name}")
        theirs, ours = dump["options"]["agents"], self._agents
        if (theirs is None) != (ours is None) or set(theirs or ()) - set(ours or ()):
            raise ValueError(f"it has agents={theirs}, but this buffer has agents={ours}")
        trajectories, commit_trajectories = self._stage_trajectories(dump)
        trajectories.table.sampled_steps, turns = int(dump["sampled"]), None
        if "turns" in dump:
            if self.settings.num_envs or self.settings.autoreset:
                raise ValueError(
                    "it has the turns of one env, so num_envs and autoreset must be None"
                )
            shown = self.demonstrations
            if shown is not None and STATE in shown.runs:
                raise ValueError(_STATE_OF_A_TEAM)
            (turns := Turns(ours or ())).restore(dump["turns"])
        names = "num_envs", "agents", "autoreset"
        has_same_envs = all(dump["options"][name] == self.options[name] for name in names)
        commit_resets = self.adder.resets.stage_restore(dump if has_same_envs else {})

        def commit() -> None:
            commit_trajectories()
            commit_resets()
            self._turns = turns

        return commit


def _label(group: Hashable) -> str:
    return "the state" if group == STATE else f"agent {group!r} and those like it"


def _single_label(group: Hashable) -> str:
    return "the state" if group == STATE else "StepReplay"
