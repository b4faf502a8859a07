"""Discrete actions that do not start at 0.

Modules count their actions from 0. Envs, episodes and replay have the env's own.
"""

from typing import Any

import gymnasium as gym
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns


def first_action(space: Any) -> int:
    return int(space.start) if isinstance(space, gym.spaces.Discrete) else 0


class ShiftActions(ConnectorV2):
    """Turns the modules' actions into the env's. Checkpoints name it by this module's path."""

    def __call__(self, *, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        def shifted(action: Any, _episode: Any, agent: Any, _module: Any) -> Any:
            space = self.input_action_space
            first = first_action(space if agent is None else space[agent])
            return action + first if first else action

        if Columns.ACTIONS in batch:
            self.foreach_batch_item_change_in_place(batch, Columns.ACTIONS, shifted)
        return batch


def shift_where_needed(pipeline: Any) -> None:
    """Extend a module-to-env pipeline if any agent's actions do not start at 0."""
    space = pipeline.input_action_space
    if any(map(first_action, space.values() if isinstance(space, gym.spaces.Dict) else [space])):
        pipeline.insert_before("NormalizeAndClipActions", ShiftActions())
