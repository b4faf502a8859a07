"""Turns of a turn-based env. Each completes the step that its agent began in its last turn."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import (
    Array,
    Data,
    Dump,
    LaneRows,
    Sample,
    StepRules,
    Trajectories,
    VectorStep,
    loose_rows,
    nests,
)
from ..datasets.contents import end_flags
from .adding import warn_of_break
from .infos import Infos
from .teams import Grouping
from .values import SCHEMA, ValueReader, check_name, checked_priorities, endings, following

_PRIORITY, _ENTRY = nests.PRIVATE + "priority", nests.PRIVATE + "entry"
_ONE_ENV, _RULES = ValueReader(None), StepRules(takes_turns=True)


class Turn(NamedTuple):
    """The arguments of `add_turn`. A further column that is None counts as absent."""

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    action: Any
    further: Data


class Turns:
    """Keeps each agent's last turn until its next one."""

    def __init__(self, agents: Sequence[Hashable]) -> None:
        self._places = {agent: place for place, agent in enumerate(agents)}
        self._waiting: dict[Hashable, Data] = {}
        """By agent, one row with the observation, action and further columns of its last turn."""
        self._ended: list[Hashable] = []
        """The agents that have ended in the episode under way."""
        self._checked_forms: dict[Hashable, Any] = {}

    def add(
        self, trajectories: Trajectories, agent: Hashable, turn: Turn, keeps_infos: bool
    ) -> None:
        """Store the step that `turn` completes, if any, or refuse it and change nothing."""
        if not isinstance(agent, Hashable) or agent not in self._places:
            raise ValueError(
                f"unknown agent {agent!r}; this buffer has agents={list(self._places)}"
            )
        ending = endings(
            _ONE_ENV.flags("terminated", turn.terminated),
            _ONE_ENV.flags("truncated", turn.truncated),
        )
        has_ended, further = bool(ending[0]), dict(turn.further)
        self._check_order(agent, has_ended, turn.action is not None)
        infos, weight = further.pop("infos", None), further.pop("weight", None)
        for name in further:
            check_name(name, is_turn=True)
        columns = {
            name: _ONE_ENV.column(name, raw, None, f" of agent {agent!r}")
            for name, raw in {"obs": turn.obs, "actions": turn.action, **further}.items()
            if raw is not None or name == "obs"
        }
        if (
            weight is not None
            and (given := checked_priorities(weight, 1, trajectories)) is not None
        ):
            columns[_PRIORITY] = given
        outcome = {"rewards": _ONE_ENV.column("rewards", turn.reward)}
        if keeps_infos and infos is not None:
            outcome["infos"] = nests.objects([Infos(infos, None, None).after_step(0, 0, False)])
        waiting = {other: last for other, last in self._waiting.items() if other != agent}
        if not has_ended:
            waiting[agent] = self._checked_copy(trajectories, agent, columns)
        if agent in self._waiting:
            step = self._completed(trajectories, agent, outcome, columns, ending, not waiting)
            trajectories.step_writer.add(step, _RULES, warn_of_break)
        if has_ended and agent not in self._ended:
            self._ended.append(agent)
        self._waiting, self._ended = waiting, self._ended if waiting else []

    def flat(self, sample: Sample, rng: np.random.Generator | None = None) -> Data:
        """The rows of all agents in a sample of env steps, in its order, with `agent` and `t`.

        An imported env step may have several rows. With `rng`, as many are kept as were drawn.
        """
        pieces, count = [], len(sample.ids)
        for key, part in sample.parts.items():
            places = np.fromiter(map(self._places.__getitem__, part.agents), np.int64)
            further = {"new_obs": part.following["obs"], "n_step": part.lengths, "t": part.t}
            further |= {"agent": places, _ENTRY: sample.for_rows(key, np.arange(count))}
            if len(places):
                pieces.append((part.data | further | end_flags(part.endings), len(places)))
        rows = pieces[0][0] if len(pieces) == 1 else merged(pieces)
        if len(pieces) > 1:
            rows = nests.select(rows, rows[_ENTRY].argsort(kind="stable"))
        if rng is not None and len(rows[_ENTRY]) > count:
            rows = nests.select(rows, np.sort(rng.choice(len(rows[_ENTRY]), count, replace=False)))
        entries = rows.pop(_ENTRY)
        return rows | {"weights": sample.weights[entries], "batch_indexes": sample.ids[entries]}

    def dump(self) -> Dump:
        waiting = [[a, loose_rows.dump_rows(SCHEMA, last, 1)] for a, last in self._waiting.items()]
        return {"waiting": waiting, "ended": list(self._ended)}

    def restore(self, dump: Dump) -> None:
        self._waiting = {a: loose_rows.restore_rows(SCHEMA, last)[0] for a, last in dump["waiting"]}
        self._ended = list(dump["ended"])

    def _check_order(self, agent: Hashable, has_ended: bool, has_action: bool) -> None:
        if has_ended and has_action:
            raise ValueError(f"agent {agent!r} has ended, so its action must be None")
        if not (has_ended or has_action):
            raise ValueError(f"agent {agent!r} has not ended, so it needs an action")
        if has_action and agent in self._ended:
            raise ValueError(
                f"agent {agent!r} has ended and now acts again, but the agents "
                f"{list(self._waiting)} have not ended. Add every agent's last turn, as "
                "env.agent_iter() gives them, or call mark_reset() when you reset the env sooner. "
                "Turns since such a reset have been stored as a part of the old game"
            )

    def _checked_copy(self, trajectories: Trajectories, agent: Hashable, turn: Data) -> Data:
        """A turn that would be refused must be refused now, and not when the next completes it."""
        form = nests.map_leaves(lambda leaf: [leaf.shape, leaf.dtype], turn)
        if form == self._checked_forms.get(agent):
            return dict(nests.map_leaves(np.array, turn))
        groups = trajectories.groups_of(agent)
        earlier = trajectories.table.layout()[groups[0]] if groups else {}
        like = turn | earlier | self._waiting.get(agent, {})
        like = {name: like[name] for name in turn}
        copy = loose_rows.as_stored(SCHEMA, f"agent {agent!r}", like, turn, 1)
        if not any(leaf.dtype.hasobject for leaf in nests.leaves(turn)):
            self._checked_forms[agent] = form
        return copy

    def _completed(
        self, trajectories: Trajectories, agent: Hashable,
        outcome: Data, turn: Data, ending: Array, is_last: bool,
    ) -> VectorStep:  # fmt: skip
        row, place = dict(self._waiting[agent]), self._places[agent]
        priority, end = row.pop(_PRIORITY, None), following("obs", row["obs"], turn["obs"], 1)
        for name in [name for name in row if name not in ("obs", "actions")]:
            after = turn[name] if name in turn else SCHEMA.blank(name, row[name], 1)
            row[f"new_{name}"] = following(name, row[name], after, 1)
        row |= outcome
        group = Grouping(trajectories).group_of(agent, lambda: row)
        by_agent = np.zeros((1, len(self._places)), np.uint8)
        by_agent[0, place] = ending[0]
        rows = LaneRows(np.array([place]), row, {"obs": end})
        return VectorStep({group: rows}, by_agent, np.array([is_last], np.uint8), priority)


def merged(pieces: list[tuple[Data, int]]) -> Data:
    """The (rows, row count) pairs of several groups of agents, as one."""
    try:
        return SCHEMA.merge(pieces)
    except ValueError as error:
        raise ValueError(
            f"the agents cannot share arrays: {error}. Ask for like ones, with agents=[...]"
        ) from None
