"""Arrays as the tensors that RLlib gives to modules, and back. RLlib's functions are slower."""

from typing import Any

import numpy as np
import torch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ..core import Array, nests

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
    values = nests.as_array(output)
    return values.astype(_NARROWER.get(values.dtype, values.dtype))
