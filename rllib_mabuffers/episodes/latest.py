"""Remembers each module's latest sample, since RLlib hands errors back without their ids."""

from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..compat.learners import dealt
from ..core import Array, Dump, Window, WindowSample, dumps
from .batch_output import id_grid


class _Latest(NamedTuple):
    """The ids and lengths of one module's latest sample, in the order that errors come back in."""

    ids: Array
    """For sequences, an `id_grid` as wide as the longest sequence, not as `padded_length`."""
    lengths: Array
    padded_length: int


class LatestSamples:
    """Matches the errors that a learner returns with the ids of each module's latest sample."""

    def __init__(self) -> None:
        self.by_module: dict[Hashable, _Latest] = {}

    def note(
        self,
        samples: Mapping[Hashable, WindowSample],
        window: Window,
        num_learners: int,
        held: Container[Hashable],
    ) -> None:
        """Remember `samples`, in the order in which RLlib splits them among `num_learners`.

        The earlier samples of modules that are not in `held` are forgotten.
        """
        self.by_module = {m: own for m, own in self.by_module.items() if m in held}
        if num_learners > 1 and samples:
            everything = np.concatenate([sample.lengths for sample in samples.values()])
            entries, piece_lengths = dealt(everything.tolist(), num_learners)
        first = 0
        for module, sample in samples.items():
            order, lengths = np.arange(len(sample.ids)), sample.lengths
            if num_learners > 1:
                own = (entries >= first) & (entries < first + len(order))
                order, lengths = entries[own] - first, piece_lengths[own]
            first += len(sample.ids)
            ids = sample.ids[order]
            if sample.burn_ins is not None:
                ids = id_grid(ids, lengths, sample.burn_ins[order], lengths.max(initial=0))
            self.by_module[module] = _Latest(ids, lengths, window.length)

    def with_ids(self, module: Hashable, errors: Array) -> tuple[Array, Any]:
        """(ids, errors), for errors on a module's latest sample in whichever shape they come."""
        if module not in self.by_module:
            raise ValueError("there is no sample to update; call sample first")
        ids, lengths, padded_length = self.by_module[module]
        if ids.ndim == 2 and np.ndim(errors) == 1:
            if len(errors) == len(ids):  # One a sequence.
                return ids.max(axis=1), errors
            if len(errors) == lengths.sum():  # One a step, from a module that is not recurrent.
                return ids[np.arange(ids.shape[1]) < lengths[:, None]], errors
        if ids.ndim == 2 and errors.size == len(ids) * padded_length:
            errors = errors.reshape(len(ids), padded_length)[:, : ids.shape[1]]
        return ids, errors

    def dump(self) -> list[Dump]:
        return [
            {
                "key": module,
                "ids": dumps.Stream.of(ids),
                "lengths": dumps.Stream.of(lengths),
                "padded": padded,
            }
            for module, (ids, lengths, padded) in self.by_module.items()
        ]

    def restore(self, dump: list[Dump]) -> None:
        for node in dump:
            ids = node["ids"].read()
            padded = node.get("padded", ids.shape[-1])  # Format 1 has the whole grid.
            self.by_module[node["key"]] = _Latest(ids, node["lengths"].read(), int(padded))
