"""Everything that an episode buffer holds, and how chunks join it."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core.columns.column import NO_SLOTS
from ..core.columns.factory import ColumnFactory
from ..core.common.dumps import Dump, Stream
from ..core.common.errors import located
from ..core.common.nests import Array, row_shape
from ..core.runs.links import ABOUT, ENDING, Runs, StagedRuns
from ..core.runs.owners import Owners
from ..core.selection.selector import PriorityRule, mean_priorities
from ..core.table import Items, StagedItems, Table
from . import spaces
from .chunks import EpisodeChunk, label
from .pending_rows import PendingRows

_STORED = ("obs", "actions", "rewards", "infos")


class _OpenRun(NamedTuple):
    module: Hashable
    slot: int
    t: int
    last_step: int


class _OpenEpisode(NamedTuple):
    number: int
    last_step: int
    runs: dict[Hashable, _OpenRun]


class _Plan:
    """What an `add` will change."""

    def __init__(self, store: "Store") -> None:
        self.arrivals: dict[Hashable, PendingRows] = {}
        self.episodes: dict[Hashable, _OpenEpisode | None] = {}
        self.finished: list[int] = []
        self.endings: list[tuple[_OpenRun, int]] = []
        self.agents: dict[Hashable, int] = {}
        self.next_step = store.table.selector.tail
        self.next_episode = store.episodes_added


class Store:
    """One table whose items are env steps, with a group of linked rows for each module.

    Priorities belong to the env steps if replay is synchronized, and otherwise to the rows.
    """

    def __init__(
        self,
        capacity: int,
        storage: ColumnFactory,
        priority_rule: PriorityRule | None,
        synchronized: bool,
    ) -> None:
        rankings = {"priority_rule" if synchronized else "row_priority_rule": priority_rule}
        self.table = Table(capacity, storage, label, row_per_step=False, **rankings)
        self.storage = storage
        self.synchronized = synchronized
        self.runs: dict[Hashable, Runs] = {}
        self.spaces: dict[Hashable, tuple[Any, Any]] = {}
        """Like `runs`, for the modules that have rows."""
        self.owners = Owners()
        """The agent of a single-agent episode is None."""
        self.steps_added = self.episodes_added = 0
        self.runs_added: Counter[Hashable] = Counter()
        """For every module that has ever had rows."""
        self._prioritized = priority_rule is not None
        self._open: OrderedDict[Hashable, _OpenEpisode] = OrderedDict()
        self._finished: deque[int] = deque()  # Each finished episode's last env step.

    @property
    def episodes(self) -> int:
        """How many episodes have a step here."""
        return len(self._open) + len(self._finished)

    def check_known(self, module: Hashable) -> None:
        """Refuse a module that has never had rows, unless no module has."""
        if self.runs_added and module not in self.runs_added:
            known = list(self.runs_added)
            raise ValueError(f"unknown {label(module)}; the known modules are {known}")

    def totals(self, module: Hashable) -> tuple[int, int, int, int]:
        """A module's rows and runs ever added, and those of them that have been evicted."""
        if (rows := self.table.row_selector(module)) is None:
            return 0, 0, 0, 0
        runs = self.runs_added[module]
        return rows.tail, runs, rows.head, runs - len(self.runs.get(module, ()))

    def add(
        self, chunks: list[EpisodeChunk], weight_of: Callable[[Hashable], float | None]
    ) -> None:
        """Store all of `chunks`, or nothing."""
        try:
            self._add(chunks, weight_of)
        except BaseException:
            self.storage.abandon()
            raise

    def _add(
        self, chunks: list[EpisodeChunk], weight_of: Callable[[Hashable], float | None]
    ) -> None:
        plan, table = _Plan(self), self.table
        first = plan.next_step
        for chunk in chunks:
            self._plan(chunk, plan)
        number, parts, staged_runs = plan.next_step - first, {}, {}
        for module, arrivals in plan.arrivals.items():
            try:
                parts[module] = arrivals.part(first, number, weight_of(module), self._prioritized)
            except ValueError as error:
                raise located(label(module), error) from None
        priorities = None
        if self.synchronized:
            priorities = mean_priorities(
                number, [(p.priorities, p.lengths) for p in parts.values()]
            )
        staged = table.stage(Items(number, parts, None, priorities))
        for module, arrivals in plan.arrivals.items():
            staged_runs[module] = arrivals.stage(parts[module])

        leaving = {
            module: self.runs[module].leaving(group.rows, group.spans.start(staged.head))
            for module, group in staged.losing.items()
        }
        self.owners.reserve(len(plan.agents))
        table.commit(staged)
        self._commit(plan)
        self.steps_added += sum(chunk.steps for chunk in chunks)
        self._link(staged_runs, leaving)
        for run, ending in plan.endings:
            self.runs[run.module].ends.array(ABOUT)[run.slot, ENDING] = ending
        self._forget_evicted()
        self._tidy(staged)

    def _plan(self, chunk: EpisodeChunk, plan: _Plan) -> None:
        episode = plan.episodes.get(chunk.episode, self._open.get(chunk.episode))
        steps = [piece.env_steps for piece in chunk.pieces]
        count = chunk.steps
        if self.synchronized and all(piece.rows != count for piece in chunk.pieces):
            # An env step that completes no row could never be updated, so it is no item.
            used = np.unique(np.concatenate([NO_SLOTS, *steps]))
            steps, count = [used.searchsorted(own) for own in steps], len(used)
        if episode is None:
            if not count:
                return
            episode = _OpenEpisode(plan.next_episode, -1, {})
            plan.next_episode += 1
        runs = dict(episode.runs)
        for piece, own_steps in zip(chunk.pieces, steps, strict=True):
            run = runs.get(piece.agent)
            held = run is not None and run.last_step >= self.table.selector.head
            if run and not (held and (run.module, run.t) == (piece.module, piece.t_started)):
                run = None
            if piece.ending:
                runs.pop(piece.agent, None)
            if not piece.rows:
                if run and piece.ending:
                    plan.endings.append((run, piece.ending))
                continue
            arrivals = self._arrivals(piece.module, plan)
            slot = run.slot if run and arrivals.continues(run.slot, piece) else None
            owner = self.owners.numbers.get(piece.agent)
            if owner is None:
                owner = plan.agents.setdefault(piece.agent, self.owners.vacant(len(plan.agents)))
            own_steps = own_steps + plan.next_step
            slot = arrivals.append(piece, slot, own_steps, owner, episode.number)
            if not piece.ending:
                t = piece.t_started + piece.rows
                runs[piece.agent] = _OpenRun(piece.module, slot, t, own_steps.item(-1))
        plan.next_step += count
        plan.episodes.pop(chunk.episode, None)
        if chunk.done and runs:
            self.storage.warn(
                "endings",
                f"An episode ended without a last step for the agents {list(runs)}. RLlib can drop "
                "that step and its reward if the env gives an agent no final observation: return "
                "one for every agent that ends, or set batch_mode='complete_episodes'.",
            )
        if chunk.done:
            plan.episodes[chunk.episode] = None
            plan.finished.append(plan.next_step - 1)
        else:
            plan.episodes[chunk.episode] = _OpenEpisode(episode.number, plan.next_step - 1, runs)

    def _arrivals(self, module: Hashable, plan: _Plan) -> PendingRows:
        if module not in plan.arrivals:
            runs = self.runs[module] if module in self.runs else Runs(self.storage, label(module))
            plan.arrivals[module] = PendingRows(module, runs)
        return plan.arrivals[module]

    def _commit(self, plan: _Plan) -> None:
        for module, arrivals in plan.arrivals.items():
            self.runs[module], self.spaces[module] = arrivals.runs, arrivals.spaces
            self.runs_added[module] += arrivals.opened
        for episode_id, episode in plan.episodes.items():
            self._open.pop(episode_id, None)
            if episode is not None:
                self._open[episode_id] = episode
        self._finished += plan.finished
        if plan.agents:
            self.owners.admit(plan.agents)
        self.episodes_added = plan.next_episode

    def _link(self, staged: dict[Hashable, StagedRuns], leaving: dict[Hashable, Array]) -> None:
        """Bring the runs up to date with the rows that the table has stored and evicted."""
        owners: set[int] = set()
        for module in staged | leaving:
            rows, gone = self.table.groups[module].rows, leaving.get(module, NO_SLOTS)
            owners.update(
                self.runs[module].commit(rows, staged.get(module), gone, self.owners.counts)
            )
        self.owners.forget_idle(owners)

    def _tidy(self, staged: StagedItems) -> None:
        """Give back what evicted rows and runs took."""
        self.table.tidy(staged)
        for module in staged.losing | staged.groups:
            if module not in self.table.groups:
                self.runs.pop(module).ends.release()
                del self.spaces[module]
            elif (slots := self.runs[module].trim(self.table.groups[module].rows)) is not None:
                self._renumber(module, slots)

    def _renumber(self, module: Hashable, slots: Array) -> None:
        """Tell the running episodes the new slots of a module's runs."""
        for episode in self._open.values():
            for agent, run in episode.runs.items():
                if run.module == module and run.last_step >= self.table.selector.head:
                    episode.runs[agent] = run._replace(slot=slots.item(run.slot))

    def _forget_evicted(self) -> None:
        head = self.table.selector.head
        while self._finished and self._finished[0] < head:
            self._finished.popleft()
        while self._open and next(iter(self._open.values())).last_step < head:
            self._open.popitem(last=False)

    def dump(self) -> Dump:
        modules = [
            {
                "key": module,
                "runs": runs.dump(),
                "spaces": [spaces.encode(space) for space in self.spaces[module]],
            }
            for module, runs in self.runs.items()
        ]
        running = [
            [episode_id, number, last_step, [[agent, *run] for agent, run in runs.items()]]
            for episode_id, (number, last_step, runs) in self._open.items()
        ]
        return {
            "table": self.table.dump(),
            "modules": modules,
            "agents": list(self.owners.agents),
            "running": running,
            "finished": Stream.of(np.array(self._finished, np.int64)),
            "steps_added": self.steps_added,
            "episodes_added": self.episodes_added,
            "runs_added": [list(entry) for entry in self.runs_added.items()],
        }

    def restore(self, dump: Dump) -> None:
        """Fill this new store from a dump."""
        self.table.restore(dump["table"])
        agents = list(dump["agents"])
        nodes = {node["key"]: node for node in dump["modules"]}
        for module, group in self.table.groups.items():
            self.runs[module] = Runs(self.storage, label(module))
            self.runs[module].restore(nodes[module]["runs"], group.rows, len(agents))
            observations, actions = map(spaces.decode, nodes[module]["spaces"])
            self.spaces[module] = observations, actions
        owners = [runs.owners() for runs in self.runs.values()]
        self.owners.restore(agents, np.concatenate([NO_SLOTS, *owners]))
        for episode_id, number, last_step, runs in dump["running"]:
            open_runs = {agent: _OpenRun(*fields) for agent, *fields in runs}
            self._open[episode_id] = _OpenEpisode(int(number), int(last_step), open_runs)
        # Format 1 has [module, owner, rows, runs] under "added".
        for module, *_, opened in dump["runs_added" if "runs_added" in dump else "added"]:
            self.runs_added[module] += int(opened)
        self._check_layout()
        self._finished = deque(dump["finished"].read().tolist())
        self.steps_added, self.episodes_added = dump["steps_added"], dump["episodes_added"]
        self._forget_evicted()

    def _check_layout(self) -> None:
        """Refuse a restored store whose parts do not go together."""
        for module, runs in self.runs.items():
            rows = self.table.groups[module].rows
            first, end = rows.read(NO_SLOTS, _STORED), runs.ends.read(NO_SLOTS, ["obs", "infos"])
            if row_shape(first["obs"]) != row_shape(end["obs"]) or first["rewards"].ndim != 1:
                raise ValueError(f"{label(module)}: the columns do not match each other")
        for episode in self._open.values():
            for agent, run in episode.runs.items():
                if run.last_step >= self.table.selector.head:
                    rows = self.table.groups[run.module].rows
                    found = self.runs[run.module].describe(run.slot, rows)
                    if found != (self.owners.numbers.get(agent), episode.number, *run[2:]):
                        raise ValueError("a running episode does not match its rows")
