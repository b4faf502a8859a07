"""Arrays as the tensors that RLlib gives to modules, and back. RLlib's functions are slower."""

from typing import Any

import numpy as np
import torch
from ray.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ..core import Array

_NARROWER = {np.dtype(np.float64): np.float32, np.dtype(np.int64): np.int32}


def as_tensors(values: Any, device: Any) -> Any:
    """A nest of arrays on `device`. Doubles become floats."""
    if type(values) is dict:
        return {name: as_tensors(own, device) for name, own in values.items()}
    if type(values) is np.ndarray and values.dtype.kind in "biuf" and values.flags.writeable:
        tensor = torch.from_numpy(values.astype(np.float32) if values.dtype.char == "d" else values)
        return tensor if device.type == "cpu" else tensor.to(device)
    return convert_to_torch_tensor(values, device)


def as_array(output: Any) -> Array:
    """A module's output as RLlib's episodes hold it, in numbers of at most 32 bits."""
    values = output.numpy(force=True) if isinstance(output, torch.Tensor) else np.asarray(output)
    return values.astype(_NARROWER.get(values.dtype, values.dtype))


def forward(module: Any, batch: dict[str, Any], explore: bool, t: int) -> dict[str, Any]:
    """A runner's call of its module, which is left in evaluation mode.

    RLlib would switch every layer's mode twice, although a runner's module never trains.
    """
    name = "forward_exploration" if explore else "forward_inference"
    if getattr(getattr(module, name), "__func__", None) is getattr(TorchRLModule, name):
        name = "_" + name
        if module.training:
            module.eval()
    method = getattr(module, name)
    return dict(method(batch, t=t) if explore else method(batch))


def scheduled(schedule: Any, t: int) -> float:
    """As `schedule.update(t)`, which makes a new tensor for `get_current_value` every time."""
    if not schedule.use_schedule:
        return float(schedule.update(t))
    value = float(schedule._schedule.value(t))
    if abs(value - schedule._curr_value.item()) > 1e-7:
        schedule._curr_value.data.fill_(value)
    return value
