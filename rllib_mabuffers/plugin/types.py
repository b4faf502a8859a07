"""Every spelling of `replay_buffer_config["type"]`."""

import importlib
from typing import Any

from ray.rllib.utils import replay_buffers as rllib


def buffer_class(spelled: Any) -> Any:
    """The class that a class, dotted path or short name stands for.

    A short name means this package's class if there is one, else RLlib's. What is neither a
    string nor a class, such as a Tune search space, is returned as it is.
    """
    if not isinstance(spelled, str):
        return spelled
    module, _, name = spelled.strip().rpartition(".")
    package = importlib.import_module(__name__.partition(".")[0])
    try:
        home = importlib.import_module(module) if module else package
        found = getattr(home if module or name in package.__all__ else rllib, name)
    except (ImportError, AttributeError):
        found = None
    if not isinstance(found, type):
        ours = [name for name in package.__all__ if name.startswith("MultiAgent")]
        raise ValueError(
            f"replay_buffer_config type {spelled!r} names no class; expected a class, a dotted "
            f"path, or one of {ours}"
        )
    return found
