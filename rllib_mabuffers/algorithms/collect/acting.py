"""Asks each module once for the actions of all its agents, as RLlib's default connectors do."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces import space_utils

from ...compat.chunks import column
from ...compat.runners import device_of, forward, scheduled, weights_number
from ...compat.tensors import as_array, as_tensors
from ...core import nests
from ..actions import first_action
from .recording import Trail
from .small_dqn import SmallDQN

_DRAW_ACTIONS = GetActions()


class Actor:
    """Acts for the agents of one runner."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._config = runner, runner.config
        self._device = torch.device(device_of(runner))
        self._small: dict[Any, SmallDQN | None] = {}

    def act(self, module: Any, trails: Sequence[Trail], explore: bool, t: int) -> None:
        """Give each of a module's trails its action, and the module's other outputs.

        `t` is the env steps of the run, by which exploration goes.
        """
        observation_space, action_space = trails[0].spaces
        seen = column("obs", [trail.observations[-1] for trail in trails], observation_space)
        if module not in self._small:
            self._small[module] = SmallDQN.of(module)
        if (small := self._small[module]) and len(trails) <= small.most_rows:
            epsilon = scheduled(module.epsilon_schedule, t) if explore else 0.0
            out = {Columns.ACTIONS: list(small.actions(seen, epsilon))}
        else:
            try:
                out = self._outputs(module, seen, trails, explore, t)
            except (RuntimeError, ValueError) as error:  # Torch's distributions refuse NaN.
                _refuse_if_not_finite(trails, error)
                raise
        actions, for_env = out.pop(Columns.ACTIONS), out.pop(Columns.ACTIONS_FOR_ENV, None)
        if not isinstance(action_space, gym.spaces.Discrete):
            scaled = list(map(self._scaled, actions, trails))
        elif action_space.start:
            scaled = actions = [action + first_action(action_space) for action in actions]
        else:
            scaled = actions
        if for_env is None or self._config.normalize_actions or self._config.clip_actions:
            for_env = scaled
        # With several agents, RLlib stores the weights' number only beside other outputs.
        is_numbered = out or trails[0].agent is None
        common = {WEIGHTS_SEQ_NO: weights_number(self._runner)} if is_numbered else {}
        for row, trail in enumerate(trails):
            trail.action, trail.action_for_env = actions[row], for_env[row]
            trail.outputs = (
                {name: own[row] for name, own in out.items()} | common if out else common
            )

    def _outputs(
        self, module: Any, seen: Any, trails: Sequence[Trail], explore: bool, t: int
    ) -> dict[str, list[Any]]:
        """The module's outputs, with a row for each trail."""
        batch, is_recurrent = {Columns.OBS: seen}, module.is_stateful()
        if is_recurrent:
            states = [trail.outputs.get(Columns.STATE_OUT) for trail in trails]
            if any(state is None for state in states):
                initial = convert_to_numpy(module.get_initial_state())
                states = [initial if state is None else state for state in states]
            seen = nests.map_leaves(lambda leaf: leaf[:, None], seen)
            batch = {Columns.OBS: seen, Columns.STATE_IN: column(Columns.STATE_IN, states)}
        with torch.no_grad():
            out = forward(module, as_tensors(batch, self._device), explore, t)
            if Columns.ACTIONS not in out:
                _DRAW_ACTIONS(rl_module=module, batch=out, episodes=[None], explore=explore)
        rows = {}
        for name, values in out.items():
            values = nests.map_leaves(as_array, values)
            if is_recurrent and name != Columns.STATE_OUT:
                values = nests.map_leaves(lambda leaf: leaf.squeeze(1), values)
            rows[name] = nests.unbatched(values)
        return rows

    def _scaled(self, action: Any, trail: Trail) -> Any:
        members = space_utils.get_base_struct_from_space(trail.spaces[1])
        if self._config.normalize_actions:
            return space_utils.unsquash_action(action, members)
        # The env gets a copy, which it may change.
        own = nests.map_leaves(lambda leaf: leaf.copy(), action)
        return space_utils.clip_action(own, members) if self._config.clip_actions else own


def _refuse_if_not_finite(trails: Sequence[Trail], cause: Exception) -> None:
    for trail in trails:
        leaves = map(np.asarray, tree.flatten(trail.observations[-1]))
        if any(leaf.dtype.kind == "f" and not np.isfinite(leaf).all() for leaf in leaves):
            whose = "" if trail.agent is None else f" of agent {trail.agent!r}"
            raise ValueError(
                f"the env's observation{whose} after {trail.t + len(trail.steps)} steps of its "
                f"episode is not finite: {trail.observations[-1]}"
            ) from cause
