"""The insides of RLlib's DQN module."""

from collections.abc import Mapping
from typing import Any

import tree
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.columns import Columns

from .versions import RAY


class DQNModuleHooks(DefaultDQNTorchRLModule):
    """Computes all Q-values, the target network's too, through `_q_values`."""

    def _q_values(self, batch: dict[str, Any], encoder: Any, head: Any) -> dict[str, Any]:
        """Compute Q-values. `head` is a network, or if dueling, a dict of networks.

        In that dict, "af" is the advantage network.
        """
        return dict(super()._qf_forward_helper(batch, encoder, head))

    def _qf_forward_helper(self, batch: dict[str, Any], encoder: Any, head: Any) -> dict[str, Any]:
        return self._q_values(batch, encoder, head)

    def _forward_train(self, batch: dict[str, Any]) -> dict[str, Any]:
        return dict(super()._forward_train(_with_joinable_observations(batch)))


def _with_joinable_observations(batch: Any) -> Any:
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
