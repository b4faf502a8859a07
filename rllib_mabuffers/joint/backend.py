"""What the backends of `StepReplay` and the episode buffers share."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..core import (
    Array,
    Data,
    Dump,
    Hindsight,
    JointSample,
    Sources,
    Trajectories,
    Window,
    is_demonstration,
    nests,
)
from ..datasets import importing, sources
from ..datasets.contents import Contents, ModuleRows, has_unit_actions, rows_per_block, step_rows
from ..datasets.cutting import FlatRuns
from ..datasets.exporting import ExportingBackend
from .agents import Agents, parse_agents, teams_of
from .output import to_columns

DEMONSTRATION_SHARE = 0.25


class TrajectoryBackend(ExportingBackend):
    """A backend with trajectories. Its methods expect the caller to hold `guard.lock`.

    The exceptions are those that read a data set, which take `guard` for each block.
    """

    trajectories: Trajectories
    sources: Sources
    """`trajectories`, and any demonstrations."""
    _is_for_rllib = False

    def __init__(self, kind: type, settings: Mapping[str, Any], seed: Any, hindsight: Any) -> None:
        super().__init__(kind, settings, seed)
        self.hindsight = Hindsight.parse(hindsight)
        if self.hindsight is not None:
            self.functions["hindsight"] = self.hindsight._asdict()
        self._hold(self._new_trajectories(), None)

    # Sampling.

    def with_hindsight(self, window: Window, sequences: bool) -> Window:
        """`window` as this buffer samples it."""
        if self.options["demonstration_share"] != DEMONSTRATION_SHARE and not self.sources.shown:
            problem = "demonstration_share has no effect, since there are no demonstrations."
            self.trajectories.factory.warn("demonstration_share", problem)
        if self.hindsight is None:
            return window
        if sequences:
            raise ValueError("hindsight relabels transitions, so this buffer cannot give sequences")
        return window._replace(hindsight=self.hindsight)

    def joint_columns(
        self, count: int, window: Window, sequences: bool, agents: Any, beta: Any
    ) -> Data:
        """A joint sample as users get it."""
        sample, agents = self.sample_joint(count, window, sequences, agents, beta)
        columns = to_columns(sample, agents, self._named)
        if self.sources.shown is not None:
            columns["is_demonstration"] = is_demonstration(sample.ids)
        return columns

    def sample_joint(
        self, count: int, window: Window, sequences: bool, agents: Any, beta: Any
    ) -> tuple[JointSample, Agents]:
        """A joint sample and the agents in its slots. `agents` and `beta` are still unchecked."""
        window = self.with_hindsight(window._replace(reads=self._reads), sequences)
        beta = self.beta(beta)
        self._prepare_joint(sequences)
        agents = self._slots(parse_agents(agents))
        sample = self.sources.sample_joint(
            self.rng, count, beta, window, sequences, teams_of(agents)
        )
        return sample, agents

    def has_whole_episode(self) -> bool:
        """Whether sequences can be drawn without a length. It warns if waiting may not help."""
        self._prepare_joint(True)
        found = [each.joint.count_whole_episodes() for each in self.sources.all]
        if not found[0] and self.trajectories.table.ids.start:
            self.trajectories.factory.warn(
                "no whole episode",
                "The buffer is full, but holds no whole episode to sample. Raise its capacity, or "
                "sample windows.",
            )
        return any(found)

    # Data in and out.

    def add_dataset(self, source: Any, allow_pickle: bool) -> None:
        trajectories = self.trajectories
        with sources.opened(source, allow_pickle) as dataset:
            with self.guard.lock:
                layouts, before = trajectories.table.layout(), trajectories.steps_added
            schema = trajectories.factory.schema
            dataset = importing.checked(dataset, self._imported, schema, layouts)
            for block in importing.runs_in(dataset, self._imported, "Importing"):
                with self.guard:
                    self._store(self.trajectories, block)
        if (added := self.trajectories.steps_added - before) > (most := self.options["capacity"]):
            warnings.warn(
                f"The data set has {added:,} env steps, so only its last {most:,} are held.",
                stacklevel=3,
            )

    def demonstrate(
        self, source: Any, adapt: Callable[[FlatRuns, bool], FlatRuns] = lambda runs, _: runs
    ) -> None:
        """Hold a data set as demonstrations. `adapt` is told whether it has RLlib's actions."""
        if source is None:
            return
        with sources.opened(source, allow_pickle=False) as dataset:

            def translate(runs: FlatRuns) -> FlatRuns:
                return adapt(self._imported(runs), dataset.has_rllib_actions)

            counted = importing.checked(dataset, translate, self.trajectories.factory.schema, {})
            shown = self._new_demonstrations(max(1, counted.rows or 0))
            for block in importing.runs_in(counted, translate, "Importing"):
                self._store(shown, block)
            if not len(shown.table):
                raise ValueError("it has no steps that this buffer stores, so no demonstrations")
        with self.guard:
            self._hold(self.trajectories, shown)

    @contextlib.contextmanager
    def keeping_demonstrations(self) -> Iterator[None]:
        """Undo a restore's replacing of the demonstrations, unless it only set their priorities."""
        own = self.sources.shown
        yield
        with self.guard:
            if own is not None and not _have_same_steps(own, self.sources.shown or own):
                self._hold(self.trajectories, own)

    def contents(self) -> Contents:
        trajectories, order = self.trajectories, self.trajectories.episode_order()
        layouts = {rows.module: rows.table for rows in self._flat_rows(order.ids(0, 0))}
        rows = sum(len(trajectories.table.positions(key)) for key in trajectories.held_groups)
        steps = max(1, rows_per_block(layouts) * len(layouts) * len(order) // max(1, rows))
        blocks = (
            [own for own in self._flat_rows(order.ids(start, start + steps)) if len(own.places)]
            for start in range(0, len(order), steps)
        )
        is_scaled = self._is_for_rllib and has_unit_actions(trajectories.table)
        return Contents(layouts, trajectories.held_agents, rows, blocks, is_scaled)

    def each_episode(self, read: Callable[[Trajectories, Array], Any]) -> Iterator[Any]:
        """Yield `read` of each episode's env steps. It takes the lock for one episode at a time.

        Steps that are added meanwhile are left out, and so are those that are evicted.
        """
        with self.guard.lock:
            trajectories, order = self.trajectories, self.trajectories.episode_order()
        for start, stop in itertools.pairwise(order.bounds.tolist()):
            with self.guard.lock:
                ids = order.ids(start, stop)
                ids = ids[ids >= trajectories.table.ids.start]
                episode = read(trajectories, ids) if len(ids) else None
            if episode is not None:
                yield episode

    def _flat_rows(self, ids: Array) -> list[ModuleRows]:
        return [
            ModuleRows(key, self._exported(step_rows(self.trajectories, own, ids)), own.draws)
            for key, own in self.trajectories.read_steps(ids).items()
        ]

    # Saving.

    def _dump_contents(self) -> Dump:
        trajectories, shown = self.trajectories, self.sources.shown
        dump = {"episodes": trajectories.dump(), "frames": trajectories.factory.dump()}
        if shown is not None:
            dump["demonstrations"] = {
                "episodes": shown.dump(),
                "frames": shown.factory.dump(),
                "reports": shown.table.dump_pending_errors(),
            }
        return dump | ({"had_hindsight": True} if self.hindsight else {})

    def _restored(self, dump: Dump) -> tuple[Trajectories, Trajectories | None]:
        """The trajectories and the demonstrations of `dump`. Where it has none, ours stay."""
        if dump.get("had_hindsight") and self.hindsight is None:
            warnings.warn(
                "The saved buffer had hindsight, whose functions are not saved. Give hindsight=... "
                "to load or to the new buffer, or samples will not be relabelled.",
                stacklevel=2,
            )
        trajectories, shown = self._new_trajectories(), self.sources.shown
        pairs = [(trajectories, dump)]
        if saved := dump.get("demonstrations"):
            shown = self._new_demonstrations(int(saved["episodes"]["table"]["capacity"]))
            pairs.append((shown, saved))
        for own, node in pairs:
            with own.factory.restoring(node["frames"]):
                own.restore(node["episodes"])
        if saved and shown is not None:
            shown.table.restore_pending_errors(saved["reports"])
        return trajectories, shown

    def _hold(self, trajectories: Trajectories, shown: Trajectories | None) -> None:
        self.trajectories = trajectories
        self.sources = Sources(trajectories, shown, self.options["demonstration_share"])

    def _steps_added(self) -> int:
        return self.trajectories.steps_added

    # What a front supplies, or may change.

    def _new_trajectories(self) -> Trajectories:
        raise NotImplementedError

    def _new_demonstrations(self, capacity: int) -> Trajectories:
        raise NotImplementedError

    def _imported(self, runs: FlatRuns) -> FlatRuns:
        """A data set's runs with the front's own columns and groups."""
        raise NotImplementedError

    def _store(self, trajectories: Trajectories, block: list[FlatRuns]) -> None:
        raise NotImplementedError

    def _exported(self, table: Data) -> Data:
        """Flat rows with the public names of their columns."""
        return table

    def _prepare_joint(self, sequences: bool) -> None:
        """Refuse a buffer that cannot give a joint sample now, or bring its index up to date."""
        if not any(len(each.table) for each in self.sources.all):
            raise ValueError("the buffer is empty: add steps before sampling")
        for each in self.sources.all if sequences else ():
            each.joint.refresh(each.open_episodes)

    def _slots(self, asked: Agents) -> Agents:
        """The checked agents, or by default the buffer's own."""
        raise NotImplementedError

    def _reads(self, column: str) -> bool:
        """Whether a sample has this further column."""
        return True

    def _named(self, data: Data) -> Data:
        """Stored columns under their public names."""
        return data


def _have_same_steps(first: Trajectories, second: Trajectories) -> bool:
    """Whether both hold the same observations, actions, rewards and ends of episodes."""

    def values(trajectories: Trajectories, ids: Array) -> list[Array]:
        schema = trajectories.factory.schema
        names = schema.observation, schema.action, schema.reward
        return [
            leaf
            for own in trajectories.read_steps(ids).values()
            for nest in (*map(own.data.get, names), own.following[names[0]], own.endings)
            for leaf in nests.leaves(nest)
        ]

    ids = first.table.ids
    if ids != second.table.ids or first.held_groups != second.held_groups:
        return False
    size = rows_per_block(first.table.layout())
    for start in ids[::size]:
        block = np.arange(start, min(start + size, ids.stop))
        pairs = itertools.zip_longest(values(first, block), values(second, block))
        if not all(np.array_equal(*pair) for pair in pairs):
            return False
    return True
