"""Plans the add of one step of several envs, which write side by side.

A *lane* is one agent's place in one env. Lane ``env * width + agent`` has a record of the run that
it is writing, and each env has a record of its episode. An env's last lane is the state's.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..common.dumps import Dump, Stream
from ..common.kernel import kernel
from ..common.nests import Array, Data, select
from ..store import STATE
from ..table import GroupRows
from . import links
from .links import ABOUT, ITEM, LINKS, NewOwners, NewRows, whole_id
from .observations import KERNEL_TYPES, equal_row, same_rows

if TYPE_CHECKING:
    from .store import Trajectories

_SLOT, _OWNER, _T, _LAST_ROW_STEP, _HAS_ENDED = range(5)
"""A lane's record: its run's slot and owner, the step that it makes next, the id of the env step of
its newest row (-1 if it has none in this episode), and whether its agent has ended."""

_EPISODE, _LAST_STEP, _PHASE, _BREAKS = range(4)
"""An env's record: its episode's number, the id of its newest env step, its phase, and its breaks.

A *break* is a step within an episode that does not start from the last observation. `_BREAKS`
counts those since a step last did, and starts at 1. It is not saved.
"""
_IDLE, _RUNNING, _JUST_ENDED = range(3)
_MOST_BREAKS = 10
"""One break is a reset by hand. So many in a row show that observations change between steps."""

_DROPPED, _ENDS, _CONTINUES, _OPENS, _JOINS = range(5)
"""A lane's fate in a step. From `_CONTINUES` on it gets a row. With `_ENDS` it gets none, but its
run ends. It opens a run with `_OPENS` in an episode's first step, and later with `_JOINS`."""

_NO_ROW, _SAME, _DIFFERENT = range(3)
"""Whether a lane was given a row, and how its observation compares with its run's last one."""

_NO_RUNS = np.empty((0, 4), np.int64)

_KEEPS_BREAKING = (
    "obs or state{} keeps differing from the last new_obs or new_state, so steps cannot be told "
    "from resets. If you have reset the env, or the steps are unrelated, call mark_reset() first. "
    "If a running normaliser changes it, add the raw values and normalise the samples, or "
    "normalise each observation once and pass that on as the next obs. If the env reuses its "
    "arrays, copy obs before you step"
)


class LaneRows(NamedTuple):
    """One group's rows in one step of all envs."""

    lanes: Array
    """Each row's lane, in rising order. See `StepWriter.lanes_of`."""
    data: Data
    end: Data
    """The observations after the step."""


class VectorStep(NamedTuple):
    """One step of all envs. It may still refer to the caller's arrays."""

    by_group: dict[Hashable, LaneRows]
    endings: Array
    """The `TERMINATED` and `TRUNCATED` bits as uint8, by env and agent."""
    done: Array
    """For each env, whether its episode is over."""
    priorities: Array | None = None
    """One for each env."""
    joiners: Array | None = None
    """By env and agent, whether the agent is to join in the next step, even if it has ended."""
    restarts: Array | None = None
    """The envs in which this is the first step of an episode, whatever came before."""

    def spread(self, env_ids: Array, num_envs: int) -> "VectorStep":
        """This step, whose envs are really those with `env_ids`, as one of all `num_envs`."""
        width, by_group = self.endings.shape[1] + 1, {}
        for group, (lanes, data, end) in self.by_group.items():
            moved = env_ids[lanes // width] * width + lanes % width
            by_group[group] = LaneRows(*select((moved, data, end), moved.argsort()))

        def widened(by_env: Array | None) -> Any:
            if by_env is None:
                return None
            values = np.zeros((num_envs, *by_env.shape[1:]), by_env.dtype)
            values[env_ids] = by_env
            return values

        return VectorStep(by_group, *map(widened, self[1:]))


class StepRules(NamedTuple):
    """How the steps of an env follow each other."""

    skips_resets: bool = False
    """The step after an episode's end is a reset, and is dropped. It is kept if it ends something,
    or if its observations show that the env was reset by hand."""
    takes_turns: bool = False
    """An agent's run goes on after the steps that it sits out."""


class StepWriter:
    """Writes the steps of `num_envs` envs into the synchronized trajectories that `store` gives.

    A run goes on while its agent acts in every step or turn, from the observation that it last saw.
    An agent whose end flag stays set gets no further rows in that episode.

    Args:
        agents: The agents that each env may have, or None for envs with a single one.
    """

    def __init__(
        self, store: Callable[[], "Trajectories"], num_envs: int, agents: Sequence[Hashable] | None
    ) -> None:
        self._store, self._agents, self._is_team = store, [*(agents or [None]), STATE], bool(agents)
        self._envs = np.tile(np.array([-1, -1, _IDLE, 1]), (num_envs, 1))
        self._lanes = np.tile(np.array([0, 0, 0, -1, 0]), (num_envs * len(self._agents), 1))

    def lanes_of(self, agents: Sequence[int], envs: int) -> Array:
        """The lanes of the agents with these indexes in the first `envs` envs, env by env."""
        lanes: Array = np.arange(envs * len(self._agents)).reshape(envs, -1).take(agents, 1)
        return lanes.ravel()

    @property
    def has_written(self) -> bool:
        return bool((self._envs[:, _LAST_STEP] >= 0).any())

    def have_ended(self) -> Array:
        """By env and agent, whether the agent has ended in an episode that goes on."""
        ended = self._lanes[:, _HAS_ENDED].reshape(len(self._envs), -1)[:, :-1] > 0
        return np.asarray(ended & (self._envs[:, _PHASE, None] == _RUNNING))

    def open_episodes(self) -> Array:
        return np.asarray(self._envs[self._envs[:, _PHASE] == _RUNNING, _EPISODE])

    def mark_reset(self, env_ids: Array) -> None:
        """Have the next step of these envs start an episode."""
        self._envs[env_ids, _PHASE] = _IDLE

    def add(
        self, step: VectorStep, rules: StepRules, on_break: Callable[["Trajectories"], None]
    ) -> None:
        """Store all of `step`, or nothing.

        `on_break` is called if an unexpected observation starts a new episode. It may refuse that.
        """
        store, owners, new = self._store(), NewOwners({}, {}), {}
        head, first = store.table.selector.head, store.table.selector.tail
        envs, lanes = self._envs.copy(), self._lanes.copy()
        if step.restarts is not None:
            envs[step.restarts, _PHASE] = _IDLE
        fates, stepped = np.zeros(len(lanes), np.int8), np.empty(len(envs), np.int64)
        count, next_episode, unusual, has_break, broken, doubted = _plan(
            envs, lanes, self._compare(store, step, head), step.endings, step.done,
            *rules, head, first, store.episodes.added, fates, stepped,
        )  # fmt: skip
        if has_break:
            on_break(store)
        if broken >= 0 or (doubted >= 0 and not self._has_reward(store, step, doubted)):
            where = f" of env {broken if broken >= 0 else doubted}" * (len(envs) > 1)
            raise ValueError(_KEEPS_BREAKING.format(where))
        if step.joiners is not None:
            by_agent = lanes.reshape(len(envs), len(self._agents), -1)[:, :-1]
            by_agent[step.joiners, _LAST_ROW_STEP], by_agent[step.joiners, _HAS_ENDED] = -1, 0
        for group, (chosen, data, end) in step.by_group.items():
            runs, opened, lengths = store.runs_of(group), 0, None
            if unusual:
                for opened, lane in enumerate(chosen[fates.take(chosen) >= _OPENS].tolist(), 1):
                    lanes[lane, _OWNER] = store.owners.number(self._agent_of(lane), group, owners)
                    lanes[lane, _SLOT] = runs.vacant(opened - 1)
            if count < len(envs) or self._is_team:
                kept = (fates.take(chosen) >= _CONTINUES).nonzero()[0]
                if len(kept) < len(chosen):
                    chosen, data, end = select((chosen, data, end), kept)
            if size := len(chosen):
                held = runs.ends.array(ABOUT) if runs.ends.tail else _NO_RUNS
                records, about = np.zeros((size, 5), np.int32), np.zeros((size, 4), np.int64)
                slots = np.empty(size, np.int64)
                _records(envs, lanes, chosen, fates, step.endings, held, records, about, slots)
                if self._is_team:
                    steps = whole_id(records[:, ITEM], first) - first
                    lengths = np.bincount(steps, minlength=count)
                rows = GroupRows(data | {LINKS: records}, size, lengths)
                new[group] = NewRows(runs, rows, slots, end | {ABOUT: about}, slots, opened)
        ended = []
        for lane in np.flatnonzero(fates == _ENDS).tolist() if unusual and self._is_team else ():
            ending = step.endings[self._place(lane)]
            ended.append((self._group_of(lane), lanes[lane, _SLOT], ending))

        def commit() -> None:
            self._envs, self._lanes, store.episodes.added = envs, lanes, next_episode
            store.steps_added += count

        priorities = None if step.priorities is None else step.priorities[stepped[:count]]
        store.append(count, new, owners, priorities, ended, commit)

    def renumber(self, group: Hashable, slots: Array) -> None:
        """Follow a group's runs to their new slots. `slots` maps old slots to new ones."""
        moved = [lane for lane in self._held_lanes() if self._group_of(lane) == group]
        self._lanes[moved, _SLOT] = slots[self._lanes[moved, _SLOT]]

    def dump(self) -> Dump:
        records = {
            "envs": Stream.of(self._envs[:, :_BREAKS].copy()),
            "lanes": Stream.of(self._lanes),
        }
        return {"vector": {"agents": self._agents, **records}} if len(self._envs) else {}

    def restore(self, dump: Dump) -> None:
        """Episodes under way go on only if the envs and agents are those of the dump."""
        saved = dump["vector"] if len(self._envs) else None
        if not saved or saved["agents"] != self._agents or len(saved["envs"]) != len(self._envs):
            return
        for name, records in (("envs", self._envs[:, :_BREAKS]), ("lanes", self._lanes)):
            if (saved[name].dtype, saved[name].shape) != (records.dtype, records.shape):
                raise ValueError("the running episodes are malformed")
            records[:] = saved[name].read()
        self._envs[:, _BREAKS] = self._envs[:, _LAST_STEP] < 0
        for lane in self._held_lanes():
            slot, owner, t, last_step, _ = self._lanes[lane].tolist()
            if owner != self._store().owners.numbers[self._agent_of(lane)]:
                raise ValueError("a running episode does not match its agent")
            episode = self._envs.item(self._place(lane)[0], _EPISODE)
            self._store().runs[self._group_of(lane)].check_open(slot, owner, episode, t, last_step)

    def _compare(self, store: "Trajectories", step: VectorStep, head: int) -> Array:
        """For each lane, `_NO_ROW`, or how its observation compares with its run's last."""
        given, name = np.zeros(len(self._lanes), np.int8), store.factory.schema.observation
        for group, rows in step.by_group.items():
            if (runs := store.runs.get(group)) is None:
                given[rows.lanes] = _DIFFERENT
                continue
            ends, obs = runs.ends, rows.data[name]
            is_usual = type(obs) is np.ndarray and obs.size and obs.dtype.char in KERNEL_TYPES
            if is_usual and (obs.dtype, obs.shape[1:]) == ends.columns[name].usual:
                _compare(self._lanes, rows.lanes, head, ends.array(name), obs, given)
            else:
                records = self._lanes[rows.lanes]
                slots = records[:, _SLOT] * (records[:, _LAST_ROW_STEP] >= head)
                given[rows.lanes] = _DIFFERENT - same_rows(ends.take(slots, [name])[name], obs)
        return given

    def _has_reward(self, store: "Trajectories", step: VectorStep, env: int) -> bool:
        """A step that is spent on a reset has none."""
        name, width = store.factory.schema.reward, len(self._agents)
        groups = (rows for group, rows in step.by_group.items() if group != STATE)
        return any(rows.data[name][rows.lanes // width == env].any() for rows in groups)

    def _held_lanes(self) -> list[int]:
        is_held = self._lanes[:, _LAST_ROW_STEP] >= self._store().table.ids.start
        return list(np.flatnonzero(is_held).tolist())

    def _place(self, lane: int) -> tuple[int, int]:
        """A lane's env, and the index of its agent."""
        return divmod(lane, len(self._agents))

    def _agent_of(self, lane: int) -> Hashable:
        return self._agents[lane % len(self._agents)]

    def _group_of(self, lane: int) -> Hashable:
        return self._store().owners.groups[self._agent_of(lane)][0]


@kernel
def _compare(lanes: Array, chosen: Array, head: int, ends: Array, obs: Array, given: Array) -> None:
    """Set `given` for the `chosen` lanes, whose observations and runs' `ends` are plain arrays."""
    held, new = ends.reshape(len(ends), -1), np.ascontiguousarray(obs).reshape(len(obs), -1)
    for i, lane in enumerate(chosen):
        same = lanes[lane, _LAST_ROW_STEP] >= head and equal_row(held, lanes[lane, _SLOT], new, i)
        given[lane] = _SAME if same else _DIFFERENT


@kernel
def _plan(
    envs: Array, lanes: Array, given: Array, endings: Array, done: Array, skips_resets: bool,
    takes_turns: bool, head: int, first: int, episode: int, fates: Array, stepped: Array,
) -> tuple[int, int, int, bool, int, int]:  # fmt: skip
    """Advance the records `envs` and `lanes` by one step, except for the slots of new runs.

    New env steps get ids from `first` on, and new episodes numbers from `episode` on. It fills
    `fates` by lane, and `stepped` with the envs that made a step.

    Returns:
        How many envs made a step, the next episode's number, how many runs open or end without a
        row, and whether there is a break. Then an env with too many breaks, and one whose step may
        be a reset that a normaliser hides; each is -1 if there is none.
    """
    width, agents = len(lanes) // len(envs), endings.shape[1]
    steps, unusual, broken, doubted, doubts, has_break, any_follows = 0, 0, -1, -1, 0, False, False
    for env in range(len(envs)):
        low, phase = env * width, envs[env, _PHASE]
        # A run goes on only if its newest row is in this env step or a later one.
        recent = 0 if takes_turns else max(envs[env, _LAST_STEP], 0)
        acts = compared = differs = flagged = returns = lives = False
        for agent in range(agents):
            lane, ending = low + agent, endings[env, agent]
            lives |= lanes[lane, _LAST_ROW_STEP] >= 0 and not lanes[lane, _HAS_ENDED]
            if given[lane] != _NO_ROW and not (
                ending and phase == _RUNNING and lanes[lane, _HAS_ENDED]
            ):
                fates[lane], acts, flagged = _OPENS, True, flagged or ending > 0
                returns |= lanes[lane, _HAS_ENDED] > 0
            elif ending and phase == _RUNNING and not lanes[lane, _HAS_ENDED]:
                lanes[lane, _HAS_ENDED] = 1
                if lanes[lane, _LAST_ROW_STEP] >= head:
                    fates[lane] = _ENDS
                    unusual += 1
        if not acts:
            envs[env, _PHASE] = _JUST_ENDED if phase == _RUNNING and done[env] else phase
            continue
        if given[low + agents] != _NO_ROW:
            fates[low + agents] = _OPENS
        for lane in range(low, low + width):
            # After an episode's end, only the agents' observations tell of a reset by hand.
            tells = lane < low + agents if phase == _JUST_ENDED else not lanes[lane, _HAS_ENDED]
            if tells and fates[lane] == _OPENS and lanes[lane, _LAST_ROW_STEP] >= max(recent, head):
                compared, differs = True, differs or given[lane] == _DIFFERENT
        # An episode stays open after its last agent ends if the env has announced a joiner. Should
        # an agent that had ended act instead, the env was reset, and this is a new episode.
        was_over = phase != _RUNNING or (returns and not lives)
        may_be_reset = skips_resets and phase == _JUST_ENDED and not flagged
        if compared and not differs and (may_be_reset or not was_over):
            envs[env, _BREAKS], any_follows = 0, True
        elif differs and not was_over:
            envs[env, _BREAKS], has_break = envs[env, _BREAKS] + 1, True
            broken = env if envs[env, _BREAKS] >= _MOST_BREAKS else broken
        elif differs and may_be_reset and envs[env, _BREAKS] > doubts:
            doubted, doubts = env, envs[env, _BREAKS]
        if may_be_reset and not differs:
            fates[low : low + width], envs[env, _PHASE] = _DROPPED, _IDLE
            continue
        starts = was_over or differs
        if starts:
            envs[env, _EPISODE], episode = episode, episode + 1
        for lane in range(low, low + width):
            if starts:
                lanes[lane, _LAST_ROW_STEP], lanes[lane, _HAS_ENDED] = -1, 0
                fates[lane] = _DROPPED if fates[lane] == _ENDS else fates[lane]
            if fates[lane] != _OPENS:
                continue
            if lanes[lane, _LAST_ROW_STEP] >= recent and not lanes[lane, _HAS_ENDED]:
                fates[lane] = _CONTINUES if lanes[lane, _LAST_ROW_STEP] >= head else _JOINS
            else:
                fates[lane], lanes[lane, _T] = _OPENS if starts else _JOINS, 0
            unusual += fates[lane] != _CONTINUES
            lanes[lane, _T] += 1
            lanes[lane, _LAST_ROW_STEP] = first + steps
            lanes[lane, _HAS_ENDED] = lane < low + agents and endings[env, lane - low] > 0
        envs[env, _LAST_STEP] = first + steps
        envs[env, _PHASE] = _JUST_ENDED if done[env] else _RUNNING
        stepped[steps] = env
        steps += 1
    # A normaliser changes all envs' observations, so an env that follows on vouches for the rest.
    doubted = -1 if any_follows or doubts + has_break < 2 else doubted
    return steps, episode, unusual, has_break, broken, doubted


@kernel
def _records(
    envs: Array, lanes: Array, chosen: Array, fates: Array, endings: Array, about: Array,
    new_links: Array, new_about: Array, slots: Array,
) -> None:  # fmt: skip
    """After `_plan`, fill in the `LINKS`, `ABOUT` and run slots of the `chosen` lanes' rows."""
    width = len(lanes) // len(envs)
    for i, lane in enumerate(chosen):
        env, agent = divmod(lane, width)
        slots[i] = new_links[i, links.RUN] = lanes[lane, _SLOT]
        new_links[i, links.PREVIOUS] = links.JOINED if fates[lane] == _JOINS else 0
        new_links[i, links.STEP] = min(lanes[lane, _T] - 1, links.MOST)
        new_links[i, links.ITEM] = envs[env, _LAST_STEP]
        new_about[i, links.LAST] = about[slots[i], links.LAST] if fates[lane] == _CONTINUES else -1
        new_about[i, links.OWNER] = lanes[lane, _OWNER]
        new_about[i, links.EPISODE] = envs[env, _EPISODE]
        if agent < endings.shape[1]:
            new_about[i, links.ENDING] = endings[env, agent]
