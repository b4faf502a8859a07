"""RLlib's DQN module, with action masks. Checkpoints name these classes by this module's path."""

from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.dqn_learner import ATOMS, QF_PREDS, QF_PROBS
from ray.rllib.core.columns import Columns

from ..compat.dqn import DQNModuleHooks
from .observations import MASK, NetworkInput, check_mask, has_goals, has_member

Batch = dict[str, Any]


class MaskedCatalog(DQNCatalog):
    """Builds the networks for an observation without its `action_mask` and `state` members."""

    def __init__(self, observation_space: Any, action_space: Any, model_config_dict: Any) -> None:
        config = model_config_dict
        filters = config.get("conv_filters") if isinstance(config, dict) else config.conv_filters
        if has_member(observation_space, MASK):
            check_mask(observation_space, action_space)
        self.network_input = NetworkInput(observation_space, filters)
        super().__init__(self.network_input.space, action_space, config)


class DQNModule(DQNModuleHooks):
    """Gives masked actions the value -inf, so that they are neither taken nor bootstrapped from.

    Where every action is masked, all have the value 0. Without a mask or goals in its
    observations, or with a catalog of the user's, it is RLlib's module.
    """

    _takes_any_observation = False
    """Use `MaskedCatalog` without a mask too, so that observations need no flattening connector."""

    def __init__(self, *args: Any, catalog_class: Any = None, **kwargs: Any) -> None:
        if catalog_class in (None, DQNCatalog, MaskedCatalog):
            space = kwargs.get("observation_space")
            masked = has_member(space, MASK) or has_goals(space)
            catalog_class = MaskedCatalog if masked or self._takes_any_observation else DQNCatalog
        super().__init__(*args, catalog_class=catalog_class, **kwargs)

    @property
    def _has_own_input(self) -> bool:
        return isinstance(self.catalog, MaskedCatalog)

    @property
    def _masked(self) -> bool:
        return self._has_own_input and has_member(self.observation_space, MASK)

    def forward_target(self, batch: Batch) -> Batch:
        outputs: Batch = super().forward_target(batch)
        if self._masked and QF_PROBS in outputs:
            all_masked = ~batch[Columns.OBS][MASK].bool().any(-1)[..., None, None]
            outputs[QF_PROBS] = torch.where(
                all_masked, _point_mass_at_zero(outputs[ATOMS]), outputs[QF_PROBS]
            )
        return outputs

    def _forward_exploration(self, batch: Batch, t: int = 0) -> Batch:
        # RLlib takes any action whose value is 0 for a masked one.
        explore = self._explore if self._has_own_input else super()._forward_exploration
        outputs: Batch = explore(batch, t)
        return outputs

    def _explore(self, batch: Batch, t: int) -> Batch:
        """Epsilon-greedy actions, among those whose value is not -inf."""
        self.epsilon_schedule.update(t)
        outputs = self.compute_q_values(batch)
        values = outputs[QF_PREDS].flatten(end_dim=-2)
        actions = values.argmax(-1)
        # The global generator is what RLlib seeds for each runner.
        chances = np.random.random(len(values))  # noqa: NPY002
        exploring = np.flatnonzero(chances < float(self.epsilon_schedule.get_current_value()))
        if len(exploring):
            allowed = (values[exploring] != -torch.inf).float()
            actions[exploring] = torch.multinomial(allowed, 1)[:, 0]
        states = {name: outputs[name] for name in outputs.keys() & {Columns.STATE_OUT}}
        return {Columns.ACTIONS: actions.reshape(outputs[QF_PREDS].shape[:-1]), **states}

    def _q_values(self, batch: Batch, encoder: Any, head: Any) -> Batch:
        seen = batch
        if self._has_own_input:
            seen = {**batch, Columns.OBS: self.catalog.network_input(batch[Columns.OBS])}
        if not self._masked:
            return super()._q_values(seen, encoder, head)
        allowed = batch[Columns.OBS][MASK].bool()
        all_masked = ~allowed.any(-1, keepdim=True)
        masked = ~(allowed | all_masked)
        if self.uses_dueling and self.num_atoms == 1:
            # RLlib centres the advantages on the mean of those that are not -inf.
            advantages = head["af"]
            head = head | {"af": lambda latent: advantages(latent).masked_fill(masked, -torch.inf)}
        outputs = super()._q_values(seen, encoder, head)
        outputs[QF_PREDS] = (
            outputs[QF_PREDS].masked_fill(masked, -torch.inf).masked_fill(all_masked, 0)
        )
        return outputs


class TeamMemberModule(DQNModule):
    """An agent's network in QMIX. It takes Dict, Tuple and discrete observations as they are."""

    _takes_any_observation = True


def _point_mass_at_zero(atoms: torch.Tensor) -> torch.Tensor:
    """The distribution over evenly spaced `atoms` that stands for a return of exactly 0."""
    nearest = atoms.new_zeros(()).clamp(atoms[0], atoms[-1])
    weights: torch.Tensor = 1 - (atoms - nearest).abs() / (atoms[1] - atoms[0])
    return weights.clamp(min=0)
