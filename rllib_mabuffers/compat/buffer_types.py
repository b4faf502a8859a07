"""Every spelling of `replay_buffer_config["type"]`."""

import difflib
import importlib
from typing import Any

from ray.rllib.utils import replay_buffers as rllib


def buffer_class(spelled: Any) -> Any:
    """The class that a class, dotted path or short name stands for.

    A short name means this package's class if there is one, else RLlib's.
    """
    if isinstance(spelled, type):
        return spelled
    if not isinstance(spelled, str):
        raise ValueError(f"replay_buffer_config type must be a class or its name, got {spelled!r}")
    module, _, name = spelled.strip().rpartition(".")
    package = importlib.import_module(__name__.partition(".")[0])
    home = None
    try:
        home = importlib.import_module(module) if module else package
        found = getattr(home if module or name in package.__all__ else rllib, name)
    except (ImportError, AttributeError, TypeError):  # A leading dot is a TypeError.
        found = None
    if isinstance(found, type):
        return found

    # Full spellings by class name. Later entries replace earlier ones that are named the same.
    known = _buffers(rllib, f"{rllib.__name__}." if module else "")
    known |= _buffers(package, f"{package.__name__}." if module else "")
    if module and home:
        known |= _buffers(home, f"{module}.")
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean {known[nearest[0]]!r}?" if nearest else ""
    ours = [name for name in package.__all__ if name.startswith("MultiAgent")]
    raise ValueError(
        f"replay_buffer_config type {spelled!r} names no class.{hint} Expected a class, a dotted "
        f"path, or one of {ours}"
    )


def _buffers(module: Any, prefix: str) -> dict[str, str]:
    """The spellings of the buffers in `module`, by their names in lower case."""
    return {name.lower(): prefix + name for name in dir(module) if name.endswith("Buffer")}
