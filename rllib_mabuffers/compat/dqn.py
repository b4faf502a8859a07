"""Lets the DQN module of older releases train on Dict observations."""

from collections.abc import Mapping
from typing import Any

import tree
from ray.rllib.core.columns import Columns

from .versions import RAY


def with_joinable_observations(batch: Any) -> Any:
    """A train batch whose Dict observations `torch.concat` takes.

    For double Q-learning, Ray 2.49 joins `obs` and `new_obs` as if they were tensors. Ray 2.61
    joins them member by member.
    """
    if RAY >= (2, 61) or not isinstance(batch[Columns.OBS], Mapping):
        return batch
    return {**batch, **{name: _Joinable(batch[name]) for name in (Columns.OBS, Columns.NEXT_OBS)}}


class _Joinable(dict[str, Any]):
    """Applies a torch function of a list of tensors to each of its members."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        parts, *others = args
        return tree.map_structure(
            lambda *members: function(members, *others, **kwargs or {}), *map(dict, parts)
        )
