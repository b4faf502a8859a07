"""What a `StepReplay` holds: trajectories that its envs write side by side."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import (
    STATE,
    Array,
    ColumnFactory,
    Data,
    Dump,
    LaneRows,
    Mixture,
    Query,
    Receipt,
    StepRules,
    Trajectories,
    VectorStep,
    nests,
    options,
    prioritization,
)
from ..datasets.contents import ModuleRows
from ..datasets.cutting import DEFAULT_MODULE, FlatRuns
from ..datasets.naming import FOLLOWS_RESET
from ..trajectory_buffer import (
    Agents,
    TrajectoryBackend,
    TrajectorySettings,
    others_than,
    parse_agents,
)
from . import values as checks
from .importing import Translator
from .infos import Infos
from .resets import Resets
from .teams import TeamStep
from .turns import PRIORITY, Turns, merged
from .values import GROUP, SCHEMA, ValueReader, check_name, check_state, endings, following

_ADDED = ("new_obs", "terminateds", "truncateds", "n_step", "weights", "batch_indexes")
_TURNS = StepRules(takes_turns=True)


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
        self.resets = Resets(settings.autoreset, settings.agents)
        self._turns: Turns | None = None
        self._values = ValueReader(settings.num_envs)
        self._rules = StepRules(skips_resets=settings.autoreset == "next_step")
        self._lanes = self.trajectories.step_writer.lanes_of([0], settings.num_envs or 1)

    # Adding.

    def add(
        self, columns: Data, terminateds: Any, truncateds: Any,
        infos: Any, env_ids: Any, further: Data,
    ) -> None:  # fmt: skip
        """`columns` has `obs`, `actions`, `rewards` and `new_obs`."""
        if self._turns is not None:
            raise ValueError("this buffer is for a turn-based env, so use add_turn and not add")
        values, ids, notes = self._values, None, self.resets.notes
        if env_ids is not None:
            ids = checks.env_ids(env_ids, values.envs)
            values = ValueReader(len(ids), "len(env_ids)")
            if not len(ids):
                return
        step, ended = self._read(values, ids, columns, terminateds, truncateds, further)
        is_overwritten = checks.is_overwritten(columns["obs"], columns["new_obs"])
        if is_overwritten and values.envs and checks.differs_by_env(columns["obs"]):
            _refuse_overwritten()  # A constant observation, such as a bandit's, may be reused.
        if notes or np.count_nonzero(step.done):
            step, notes = self.resets.review(
                step, Infos(infos, values.envs, self._agents),
                range(len(step.done)) if ids is None else ids.tolist(), ended,
            )  # fmt: skip
        if self.hindsight is not None and infos is not None:
            self._add_infos(step, Infos(infos, values.envs, self._agents))
        if ids is not None:
            step = step.spread(ids, len(self._lanes))
        on_break = _refuse_overwritten if is_overwritten else self._warn_of_break
        self.trajectories.step_writer.add(step, self._rules, on_break)
        self.resets.notes = notes

    def add_turn(
        self, agent: Hashable, reward: Any, terminated: Any, truncated: Any,
        turn: Data, further: Data,
    ) -> None:  # fmt: skip
        """`turn` has `obs` and `actions`."""
        turns = self._turns or self._new_turns()
        outcome = {"rewards": self._values.column("rewards", reward)}
        infos, weight = further.pop("infos", None), further.pop("weight", None)
        for name in further:
            check_name(name, is_turn=True)
        if self.hindsight is not None and infos is not None:
            outcome["infos"] = nests.objects([Infos(infos, None, None).after_step(0, 0, False)])
        if weight is not None and (priorities := self._priorities(weight, 1)) is not None:
            further[PRIORITY] = priorities[0]
        step, commit = turns.plan(
            self.trajectories, agent, outcome, terminated, truncated, turn | further
        )
        if step is not None:
            self.trajectories.step_writer.add(step, _TURNS, self._warn_of_break)
        commit()
        self._turns = turns

    def take_turns(self) -> None:
        """Make this a buffer for `add_turn`, as the first call of that would."""
        self._turns = self._new_turns()

    def mark_reset(self, env_ids: Any) -> None:
        ids = np.arange(len(self._lanes))
        ids = ids if env_ids is None else checks.env_ids(env_ids, self._values.envs)
        self.trajectories.step_writer.mark_reset(ids)
        for env in ids.tolist():
            self.resets.notes.pop(env, None)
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

    def _read(
        self, values: ValueReader, ids: Array | None,
        columns: Data, terminateds: Any, truncateds: Any, further: Data,
    ) -> tuple[VectorStep, Array | None]:  # fmt: skip
        """The step as it is given, and for a team, which agents had ended before it."""
        weight = alive = state = new_state = ended = None
        if further:
            weight, alive, state = (further.pop(n, None) for n in ("weight", "alive", "state"))
            spelling = "new_state" if "new_state" in further or state is None else "next_state"
            new_state, columns = further.pop(spelling, None), columns | further
            for name in further:
                check_name(name)
        if self._agents is not None:
            ended = self.trajectories.step_writer.have_ended()[slice(None) if ids is None else ids]
            step, idlers = TeamStep(values, self._agents, self.trajectories, ended).read(
                columns, terminateds, truncateds, alive, self.settings.autoreset == "same_step"
            )
            if idlers:
                problem = "got a reward but have no action, so it is not stored"
                self.warn("idle", f"The agents {idlers} {problem}.")
        elif alive is None:
            ends = endings(
                values.flags("terminateds", terminateds), values.flags("truncateds", truncateds)
            )
            data = {name: values.column(name, raw) for name, raw in columns.items()}
            rows = checks.lane_rows(self._lanes if ids is None else self._lanes[: len(ids)], data)
            step = VectorStep({GROUP: rows}, ends.reshape(-1, 1), ends)
        else:
            raise ValueError("alive is for a buffer with agents=[...]")
        if (state is None) != (new_state is None):
            raise ValueError("give both state and new_state, or neither")
        check_state(self.trajectories, state is not None)
        if state is not None:
            lanes = self._lanes[: len(step.done)] + step.endings.shape[1]
            before, after = values.column("state", state), values.column("new_state", new_state)
            end = following("state", before, after, len(lanes))
            step.by_group[STATE] = LaneRows(lanes, {"obs": before}, {"obs": end})
        if weight is not None:
            step = step._replace(priorities=self._priorities(weight, len(step.done)))
        return step, ended

    def _add_infos(self, step: VectorStep, infos: Infos) -> None:
        """Give each row the infos after its step, for hindsight's functions."""
        for rows in (rows for group, rows in step.by_group.items() if group != STATE):
            lanes = (divmod(lane, step.endings.shape[1] + 1) for lane in rows.lanes.tolist())
            rows.data["infos"] = nests.objects(
                [infos.after_step(env, place, step.done[env]) for env, place in lanes]
            )

    def _priorities(self, weight: Any, envs: int) -> Array | None:
        given = prioritization.check_priorities(weight, "weight")
        if len(given) not in (1, envs):
            raise ValueError(f"weight must be one number, or one for each env; got {len(given)}")
        if not self.settings.alpha:
            options.warn_once("step weight", "StepReplay ignores weight, since alpha is 0.")
            return None
        return np.broadcast_to(given, envs)

    def _warn_of_break(self) -> None:
        self.warn(
            "break",
            "An obs or state differs from the last new_obs or new_state, though no end flag was "
            "set. A new episode starts there, which is right after a reset by hand; mark_reset() "
            "tells the buffer so. If a normaliser has changed it, add the raw values.",
        )

    def _new_turns(self) -> Turns:
        settings = self.settings
        if settings.agents is None or settings.num_envs or settings.autoreset:
            raise ValueError(
                "a turn-based env needs a buffer with agents=[...], and no num_envs or autoreset"
            )
        if self.trajectories.step_writer.has_written or any(STATE in s.runs for s in self.sources):
            raise ValueError("this buffer has steps of agents that move simultaneously, not turns")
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
        return dump | ({"notes": self.resets.dump()} if self.resets.notes else {})

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        if dump["class"] != self.class_name:
            raise ValueError(f"it is the state of a {dump['class']}, not of a {self.class_name}")
        theirs, ours = dump["options"]["agents"], self._agents
        if (theirs is None) != (ours is None) or set(theirs or ()) - set(ours or ()):
            raise ValueError(f"it has agents={theirs}, but this buffer has agents={ours}")
        trajectories, commit_trajectories = self._stage_trajectories(dump)
        trajectories.table.sampled_steps, turns, notes = int(dump["sampled"]), None, {}
        if "turns" in dump:
            if self.settings.num_envs or self.settings.autoreset:
                raise ValueError(
                    "it has the turns of one env, so num_envs and autoreset must be None"
                )
            (turns := Turns(ours or ())).restore(dump["turns"])
        if all(dump["options"][n] == self.options[n] for n in ("num_envs", "agents", "autoreset")):
            notes = Resets.restored(dump.get("notes", []))

        def commit() -> None:
            commit_trajectories()
            self._turns, self.resets.notes = turns, notes

        return commit


def _refuse_overwritten() -> None:
    raise ValueError(
        "obs and new_obs are the same array, so the env has overwritten obs, as a vector env with "
        "copy=False does. Copy obs before you step"
    )


def _label(group: Hashable) -> str:
    return "the state" if group == STATE else f"agent {group!r} and those like it"


def _single_label(group: Hashable) -> str:
    return "the state" if group == STATE else "StepReplay"
