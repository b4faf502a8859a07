"""Runs a recurrent Q-network over padded sequences, without spending much on the padding."""

from collections.abc import Callable
from typing import Any

import torch
import tree
from ray.rllib.algorithms.dqn import dqn_learner as keys
from ray.rllib.core.columns import Columns
from torch import Tensor

from .returns import Batch

BY_STEP = {keys.QF_PREDS, keys.QF_LOGITS, keys.QF_PROBS}
"""The outputs that have an axis for the steps."""


def unrolled(
    forward: Callable[[Batch], Batch], seen: Any, state: Any, lengths: Tensor,
    burn_in: Tensor | None = None,
) -> Batch:  # fmt: skip
    """The outputs of `forward` on the observations `seen`. Those at padding mean nothing.

    The steps are cut where that spares the most padding, and only the longer sequences are read
    on. They are also cut after the `burn_in`, a mask of steps into which no gradient may flow back.
    """
    count, width = tree.flatten(seen)[0].shape[:2]
    longest = max(1, int(lengths.max()))
    split = 0 if burn_in is None else min(longest, int(burn_in.sum(1).max()))
    ordered = lengths.sort().values
    spared = torch.arange(1, count + 1, device=lengths.device) * (longest - ordered)
    cuts = {split, longest, int(ordered[spared.argmax()]) if spared.max() > count else 0} - {0}
    rows, start, out = torch.arange(count, device=lengths.device), 0, Batch()
    for stop in sorted(cuts):
        if not (go_on := lengths[rows] > start).all() and start:
            rows, state = rows[go_on], _selected(state, go_on)
        if burn_in is not None and start == split > 0:
            state = _detached(state, burn_in[rows, 0])
        found = forward(
            {Columns.OBS: _selected(seen, (rows, slice(start, stop))), Columns.STATE_IN: state}
        )
        for name, values in found.items():
            if name not in BY_STEP:
                out[name] = values
                continue
            if name not in out:
                out[name] = values.new_zeros(count, width, *values.shape[2:])
            out[name][rows, start:stop] = values
        start, state = stop, out.pop(Columns.STATE_OUT)
    return out


def _selected(values: Any, index: Any) -> Any:
    return tree.map_structure(lambda own: own[index], values)


def _detached(state: Any, rows: Tensor) -> Any:
    def detached(own: Tensor) -> Tensor:
        return own.detach().where(rows.reshape(-1, *[1] * (own.ndim - 1)), own)

    return tree.map_structure(detached, state)
