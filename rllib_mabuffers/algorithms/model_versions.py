"""Keeps the networks of older checkpoints as they were.

A config has a model version, which it passes to its modules in `model_config`. Version 1 is that of
releases 0.1 and 0.2, whose configs and modules do not say so. In version 2:

- DQN's network sees an observation's `state`.
- Networks get bytes, as of images, in [0, 1], and with their channels last.
- The value stream of a dueling, distributional head has an output for each atom.
- With `normalize_actions=False`, SAC scales its actions to their bounds.
- A module's overrides of the config shape its networks.
- QMIX has the settings in `team_settings.FIRST_VERSION`, and other default networks.
"""

from collections.abc import Mapping
from typing import Any

MODEL_VERSION = "model_version"
NEWEST = 2


def is_first_version(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get(MODEL_VERSION, 1) == 1)


def versioned(model_config: Any) -> Any:
    """An older module's `model_config` with its version, which a spec made of the module keeps."""
    return {MODEL_VERSION: 1} | model_config if isinstance(model_config, dict) else model_config
