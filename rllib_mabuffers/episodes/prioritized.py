"""`MultiAgentPrioritizedEpisodeReplayBuffer`."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.utils.replay_buffers import multi_agent_prioritized_episode_buffer as rllib

from ..compat.learners import dealt
from ..core.common.dumps import Dump, Stream
from ..core.common.errors import located
from ..core.common.nests import Array, as_array
from ..core.selection.pending_errors import PendingErrors
from .chunks import label
from .request import Request
from .sampling import Drawn, id_grid
from .uniform import MultiAgentEpisodeReplayBuffer


class _Latest(NamedTuple):
    """A module's latest sample, in the order of its errors."""

    ids: Array
    """For sequences, a grid that is only as wide as the longest."""
    lengths: Array
    padded_length: int


class MultiAgentPrioritizedEpisodeReplayBuffer(
    MultiAgentEpisodeReplayBuffer, rllib.MultiAgentPrioritizedEpisodeReplayBuffer
):
    """Prioritized replay of episodes. Each row has a priority; if synchronized, each env step.

    It takes the arguments of `MultiAgentEpisodeReplayBuffer`, and:

    Args:
        alpha: P(i) = p_i ** alpha / sum. 1 by default.
        beta: The exponent of the importance weights where `sample` is given none, or a
            schedule ``[[step, value], ...]`` over env steps added. 0.4 by default.
        eps: An update sets p = |error| + eps. 1e-6 by default.
    """

    _prioritized = True

    def __init__(self, capacity: int | float | str = 10000, **kwargs: Any) -> None:
        super().__init__(capacity, **kwargs)
        self._reports = PendingErrors()
        self._latest: dict[Hashable, _Latest] = {}

    def update_priorities(self, priorities: Any, module_id: Hashable | None = None) -> None:
        """Set priorities from TD errors.

        Takes ``(td_errors, module_id)`` for that module's latest sample, or
        ``{module_id: (batch_indexes, td_errors)}`` for any. A sequence's errors are combined
        into the priority of the row that was drawn, leaving out padding and burn-in. If anything
        is wrong a `ValueError` says what, and no priority changes.
        """
        given = priorities if isinstance(priorities, Mapping) else {module_id: [priorities]}
        with self._guard:
            updates = {}
            for module, update in given.items():
                selector = self._selector(module)
                module = next(iter(self._latest), None) if module is None else module
                try:
                    if given is not priorities:
                        update = self._in_latest(module, *update)
                    elif not (isinstance(update, tuple | list) and len(update) == 2):
                        raise ValueError("expected (batch_indexes, td_errors)")
                    updates[module] = selector.check_update(
                        update[0], update[1], lambda ids: ids != -1
                    )
                except ValueError as error:
                    raise located(label(module), error) from None
            if self._store.synchronized:
                self._reports.apply(self._store.table.selector, updates)
            else:
                for module, checked in updates.items():
                    self._selector(module).update(*checked)

    def _in_latest(self, module: Hashable, errors: Any) -> tuple[Array, Any]:
        """The ids that go with errors for the latest sample, in whichever shape they come."""
        errors = as_array(errors)
        if module not in self._latest:
            if module in self._store.table.retired:  # So id 0 is evicted, like all of its own.
                return np.zeros(len(np.atleast_1d(errors)), np.int64), errors
            raise ValueError("there is no sample to update; call sample first")
        ids, lengths, padded_length = self._latest[module]
        if ids.ndim == 2 and np.ndim(errors) == 1:
            if len(errors) == len(ids):  # One a sequence.
                return ids.max(axis=1), errors
            if len(errors) == lengths.sum():  # One a step, from a module that is not recurrent.
                return ids[np.arange(ids.shape[1]) < lengths[:, None]], errors
        if ids.ndim == 2 and errors.size == len(ids) * padded_length:
            errors = errors.reshape(len(ids), padded_length)[:, : ids.shape[1]]
        return ids, errors

    def _draw(self, request: Request, num_learners: int) -> dict[Hashable, Drawn]:
        sample = super()._draw(request, num_learners)
        self._reports.samples += 1
        self._latest = {m: own for m, own in self._latest.items() if m in self._store.runs}
        if num_learners > 1 and sample:
            everything = np.concatenate([drawn.lengths for drawn in sample.values()])
            entries, piece_lengths = dealt(everything.tolist(), num_learners)
        first = 0
        for module, drawn in sample.items():
            ids, lengths = drawn.ids.copy(), drawn.lengths
            if num_learners > 1:
                own = (entries >= first) & (entries < first + len(ids))
                ids, lengths = ids[entries[own] - first], piece_lengths[own]
            first += len(drawn.ids)
            if request.length:
                ids = id_grid(ids, lengths, request.burn_in, lengths.max(initial=0))
            self._latest[module] = _Latest(ids, lengths, request.length)
        return sample

    def _dump(self) -> Dump:
        latest = [
            {"key": module, "ids": Stream.of(ids), "lengths": Stream.of(lengths), "padded": padded}
            for module, (ids, lengths, padded) in self._latest.items()
        ]
        return super()._dump() | {"latest": latest, "reports": self._reports.dump()}

    def _restore(self, dump: Dump) -> Callable[[], None]:
        adopt_store = super()._restore(dump)
        latest = {}
        for node in dump.get("latest", ()):
            ids = node["ids"].read()
            padded = node.get("padded", ids.shape[-1])  # Format 1 has the whole grid.
            latest[node["key"]] = _Latest(ids, node["lengths"].read(), int(padded))
        issued = dump["episodes"]["table"]["selector"]["tail"]
        reports = PendingErrors.restored(dump.get("reports", []), issued)

        def adopt() -> None:
            adopt_store()
            self._latest, self._reports = latest, reports

        return adopt


PrioritizedEpisodeReplayBuffer = MultiAgentPrioritizedEpisodeReplayBuffer
