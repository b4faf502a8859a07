"""Moves one network's weights to another's: a target's, or a runner's in the same process."""

from typing import Any

import torch
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule
from torch import Tensor, nn

from ..compat.layers import tensors_of


class Follower:
    """Pairs each tensor in the state of `network` with that of the same name in `leader`.

    It looks the tensors up each time, since a layer may replace its buffers.
    """

    def __init__(self, network: nn.Module, leader: nn.Module) -> None:
        self._places: list[tuple[Any, Any, str]] = []
        # Tied weights have several names.
        for path in {id(own): n for n, own in network.state_dict(keep_vars=True).items()}.values():
            layer, _, name = path.rpartition(".")
            own, leading = (
                tensors_of(each.get_submodule(layer), name) for each in (network, leader)
            )
            self._places.append((own, leading, name))

    @torch.no_grad()
    def follow(self, share: float = 1.0) -> None:
        """Move this `share` of the way. Counters, such as batch normalization's, are copied."""
        moved: tuple[list[Tensor], list[Tensor]] = [], []
        copied: tuple[list[Tensor], list[Tensor]] = [], []
        for layer, leading, name in self._places:
            own = layer[name]
            ours, theirs = moved if share < 1 and own.is_floating_point() else copied
            ours.append(own)
            theirs.append(leading[name])
        if moved[0]:
            torch._foreach_lerp_(*moved, share)
        if copied[0]:
            torch._foreach_copy_(*copied)


def followers(modules: dict[Any, Any], leaders: Any) -> list[Follower] | None:
    """A follower for each of `modules` that has weights. None if any has other state too."""
    found = []
    for module_id, module in modules.items():
        methods = type(module).get_state, type(module).set_state
        if module_id not in leaders or methods == (RLModule.get_state, RLModule.set_state):
            continue
        is_plain = methods == (TorchRLModule.get_state, TorchRLModule.set_state)
        if not is_plain or any(name.endswith("_extra_state") for name in module.state_dict()):
            return None
        found.append(Follower(module, leaders[module_id].unwrapped()))
    return found
