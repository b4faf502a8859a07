"""Correct, fast and lean replay buffers for Ray RLlib.

Each name is imported on first use, so that what does not need Ray does not load it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batches.lockstep import timeslices as timeslices
    from .batches.mixin import MultiAgentMixInReplayBuffer as MultiAgentMixInReplayBuffer
    from .batches.prioritized import (
        MultiAgentPrioritizedReplayBuffer as MultiAgentPrioritizedReplayBuffer,
    )
    from .batches.uniform import MultiAgentReplayBuffer as MultiAgentReplayBuffer
    from .loading import load as load

_HOMES = {
    "MultiAgentMixInReplayBuffer": "batches.mixin",
    "MultiAgentPrioritizedReplayBuffer": "batches.prioritized",
    "MultiAgentReplayBuffer": "batches.uniform",
    "load": "loading",
    "timeslices": "batches.lockstep",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
