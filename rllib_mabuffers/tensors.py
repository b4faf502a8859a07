"""Samples as torch tensors. Torch is imported only when a device is asked for."""

from typing import Any

import numpy as np

from .core import Data, nests

_FLOAT32 = ("rewards", "weights")


def checked_device(device: Any) -> Any:
    """`device` as a `torch.device` that can be used, or None."""
    if device is None:
        return None
    import torch

    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError, ImportError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from None


def to_device(sample: Data, device: Any, *, pinned: bool = False) -> Data:
    """`sample` with its numeric arrays as tensors on a checked `device`, if that is not None.

    With `pinned`, copies to a GPU go through pinned memory, and this thread does not wait for them.
    """
    if device is None:
        return sample
    import torch

    def convert(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
            return leaf
        tensor = torch.from_numpy(leaf.astype(np.float32, copy=False) if name in _FLOAT32 else leaf)
        if pinned and device.type == "cuda":
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return {
        name: nests.map_leaves(lambda leaf, name=name: convert(name, leaf), values)
        for name, values in sample.items()
    }
