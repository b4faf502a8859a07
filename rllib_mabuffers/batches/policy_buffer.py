"""One policy's table, or in lockstep that of all policies, and how it is sampled."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ..core.columns.factory import ColumnFactory
from ..core.common import options
from ..core.common.dumps import Dump, freeze
from ..core.common.errors import located
from ..core.common.guard import Guard
from ..core.common.nests import Array
from ..core.selection.pending_errors import PendingErrors
from ..core.selection.quota import draw_enough
from ..core.selection.selector import check_priorities
from ..core.table import Table
from .output import plain_batch, to_sample_batch
from .policy_rows import label
from .settings import Settings
from .whole_episodes import Unfinished


class Picks(NamedTuple):
    """Chosen items, their importance weights, and the steps at which the sample is cut off."""

    ids: Array
    weights: Array
    limit: int | None = None


@dataclass
class Shared:
    """What the tables of one buffer have in common."""

    guard: Guard
    rng: np.random.Generator
    env_steps: int = 0
    """Those ever added, which a schedule of beta follows."""
    wanted: Collection[Hashable] | None = None
    """While an algorithm draws, the policies that it trains. Samples leave out the others."""


class PolicyBuffer:
    """An entry of `replay_buffers`: what RLlib calls an underlying buffer.

    Users may call `len`, `sample`, `update_priorities`, `stats` and `get_state`.
    """

    def __init__(
        self, key: Hashable, settings: Settings, storage: ColumnFactory, shared: Shared
    ) -> None:
        self.capacity = settings.capacity
        self._key, self._settings, self._shared = key, settings, shared
        self._guard, self._rng = shared.guard, shared.rng
        self._prioritized = settings.priority_rule is not None
        self._padded = settings.storage_unit == "sequences"
        self._table = Table(
            self.capacity,
            storage,
            label,
            priority_rule=settings.priority_rule,
            row_per_step=not settings.lockstep,
        )
        self._unfinished = Unfinished(self.capacity)
        self._reports = PendingErrors()
        self._sampled = 0

    def __len__(self) -> int:
        return len(self._table)

    @property
    def _next_idx(self) -> int:
        return self._table.selector.tail % self.capacity

    def sample(self, num_items: int, beta: float | None = None, **unknown: Any) -> Any:
        """`num_items` items: a `SampleBatch`, or in lockstep a `MultiAgentBatch`."""
        options.warn_of_unknown("sample", unknown, ["num_items", "beta"])
        with self._guard.lock:
            plan = self._settings.beta if beta is None else options.schedule("beta", beta)
            number = options.count("num_items", num_items, 0) if len(self) else 0
            picks = self._draw(number, options.value_at(plan, self._shared.env_steps))
            batches, steps = self._serve(picks)
        if self._settings.lockstep:
            return MultiAgentBatch(batches, steps)
        return batches.get(self._key, SampleBatch())

    def update_priorities(self, idxes: Any, priorities: Any) -> None:
        """Set priorities as they are given, with no eps added."""
        with self._guard.lock:
            ids, values = self._check_update(self._key, idxes, priorities)
            self._table.selector.update(ids, check_priorities(values, "priorities"), eps=0.0)

    def stats(self, debug: bool = False) -> dict[str, Any]:
        """RLlib's figures, and some more. `debug` adds the spread of the priorities."""
        with self._guard.lock:
            table = self._table
            return {
                "added_count": table.clock.tail,
                "added_count_wrapped": table.clock.tail % self.capacity,
                "eviction_started": table.clock.tail >= self.capacity,
                "sampled_count": self._sampled,
                "est_size_bytes": table.nbytes + self._unfinished.nbytes,
                "num_entries": len(table),
                "fill": table.steps / self.capacity,
                "dropped_episodes": self._unfinished.dropped,
                **table.selector.health(debug),
            }

    def get_state(self) -> dict[str, Any]:
        """This part of the buffer's state."""
        with self._guard.lock:
            state: dict[str, Any] = freeze(self._dump())
        return state

    def _sample_steps(self, number: int, beta: float) -> SampleBatch | None:
        """As `_draw` and `_serve`, if the table holds plain single steps of one policy."""
        table = self._table
        group = table.groups.get(self._key)
        if group is None or self._padded or not (table.clock.one_each and table.clock.tail):
            return None
        if number:
            number = max(number, self._settings.min_sample_size or 0)
        ids, weights = table.selector.draw(self._rng, number, beta)
        data = group.rows.read(ids)
        if self._prioritized:
            data["weights"], data["batch_indexes"] = weights, ids
        self._sampled += number
        return plain_batch(data, number, None)

    def _draw(self, number: int, beta: float) -> Picks:
        """`number` items, or as many as give exactly `min_sample_size` steps if that is more."""
        table, least = self._table, self._settings.min_sample_size if number else None
        if least and table.clock.one_each:
            number, least = max(number, least), None
        picks = Picks(*self._draw_items(number, beta))
        return self._fill(picks, least, beta) if least and self._steps(picks) < least else picks

    def _draw_items(self, number: int, beta: float) -> tuple[Array, Array]:
        """(ids, weights) of items in which a wanted policy has rows. One must have some."""
        table, wanted = self._table, self._shared.wanted
        if wanted is None or all(key in wanted for key in table.groups):
            return table.selector.draw(self._rng, number, beta)

        def has_rows(ids: Array) -> Array:
            groups = (group for key, group in table.groups.items() if key in wanted)
            return np.minimum(1, sum(group.spans.bounds(ids)[1] for group in groups))

        return draw_enough(table.selector, self._rng, beta, number, 1, has_rows)

    def _steps(self, picks: Picks) -> int:
        return int(self._table.clock.bounds(picks.ids)[1].sum())

    def _fill(self, picks: Picks, steps: int, beta: float) -> Picks:
        """`picks`, topped up with draws and cut off to give exactly `steps` steps."""
        table = self._table
        while (lacking := steps - self._steps(picks)) > 0:
            ids, weights = self._draw_items(-(-lacking * len(table) // table.steps), beta)
            picks = Picks(np.append(picks.ids, ids), np.append(picks.weights, weights))
        kept = 1 + table.clock.bounds(picks.ids)[1].cumsum().searchsorted(steps)
        return Picks(picks.ids[:kept], picks.weights[:kept], steps)

    def _serve(self, picks: Picks) -> tuple[dict[Hashable, SampleBatch], int]:
        """Read a sample, and count it."""
        batches, steps = self._read(picks)
        self._sampled += steps
        self._reports.samples += 1
        return batches, steps

    def _read(self, picks: Picks) -> tuple[dict[Hashable, SampleBatch], int]:
        """The picked items' rows by policy, and how many steps they make."""
        table = self._table
        steps, last_steps = len(picks.ids), 0
        if not table.clock.one_each:
            steps = self._steps(picks)
            if picks.limit is not None and steps > picks.limit:
                last_steps = int(table.clock.bounds(picks.ids[-1:])[1][0]) - steps + picks.limit
                steps = picks.limit
        batches = {}
        for policy_id, (data, lengths) in table.read(picks.ids, self._shared.wanted).items():
            batch = to_sample_batch(
                data, lengths, picks.ids, picks.weights, last_steps, self._settings
            )
            if batch.count or not steps:
                batches[policy_id] = batch
        return batches, steps

    def _check_update(self, policy_id: Hashable, ids: Any, errors: Any) -> tuple[Array, Array]:
        counted = self._real_rows if self._padded else None
        try:
            return self._table.selector.check_update(ids, errors, counted)
        except ValueError as error:
            raise located(label(policy_id), error) from None

    def _real_rows(self, ids: Array) -> Any:
        """Where errors come one a padded row, those on neither padding nor burn-in."""
        width, table = self._settings.replay_sequence_length, self._table
        items, counted = np.ascontiguousarray(ids[::width]), ids != -1
        if len(ids) % width or (counted & (items.repeat(width) != ids)).any():
            return counted
        held = (items >= table.selector.head) & (items < table.selector.tail)
        lengths, offsets = np.where(held, table.clock.bounds(items)[1], width), np.arange(width)
        real = (offsets >= self._settings.replay_burn_in) & (offsets < lengths[:, None])
        return counted & real.ravel()

    def _dump(self) -> Dump:
        return {
            "key": self._key,
            "table": self._table.dump(),
            "unfinished": self._unfinished.dump(),
            "reports": self._reports.dump(),
            "sampled": self._sampled,
        }

    def _restore(self, dump: Dump) -> None:
        self._table.restore(dump["table"])
        self._unfinished.restore(dump["unfinished"])
        self._reports = PendingErrors.restored(dump["reports"], self._table.selector.tail)
        self._sampled = int(dump["sampled"])
