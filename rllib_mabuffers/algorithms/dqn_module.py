"""DQN's networks. Checkpoints name these classes by this module's path."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.algorithms.dqn import dqn_learner as keys
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from torch import Tensor

from ..compat.columns import BURN_IN
from ..compat.layers import StaysInTrainingMode, apply_head, encode
from ..core import Array, kernel
from .model_versions import is_first_version, versioned
from .observations import MASK, STATE, OwnInput, has_goals, needs_own_input
from .returns import Batch
from .unrolling import BY_STEP, unrolled

OBS, STATE_IN, STATE_OUT = Columns.OBS, Columns.STATE_IN, Columns.STATE_OUT


class MaskedCatalog(OwnInput, DQNCatalog):
    """Builds the networks for an observation without its `action_mask`."""

    @staticmethod
    def unseen(space: Any, model_config: Any) -> tuple[str, ...]:
        # Goal-based envs are not teams, and may well call what the agent sees its state.
        hides_state = model_config.get("hides_state") or is_first_version(model_config)
        return (MASK, STATE) if hides_state and not has_goals(space) else (MASK,)


class DQNModule(StaysInTrainingMode, DefaultDQNTorchRLModule):
    """RLlib's encoder and heads, with Q-values and outputs as the papers have them.

    A masked action has the value -inf, so that it is neither taken nor bootstrapped from. Where
    every action is masked, all have the value 0. With a catalog of the user's, observations go to
    its encoder as they are.
    """

    _takes_any_observation = False
    """Use `MaskedCatalog` for a Box too, so that one of any shape needs no flattening connector."""

    def __init__(self, *args: Any, catalog_class: Any = None, **kwargs: Any) -> None:
        self.finds_masks = catalog_class in (None, DQNCatalog, MaskedCatalog)
        if self.finds_masks:
            if not isinstance(actions := kwargs.get("action_space"), gym.spaces.Discrete | None):
                raise ValueError(f"DQN needs Discrete actions, not {actions}. SAC takes a Box")
            space = kwargs.get("observation_space")
            is_own = needs_own_input(space) or (space is not None and self._takes_any_observation)
            catalog_class = MaskedCatalog if is_own else DQNCatalog
        kwargs["model_config"] = versioned(kwargs.get("model_config"))
        super().__init__(*args, catalog_class=catalog_class, **kwargs)

    def setup(self) -> None:
        if isinstance(self.catalog, DQNCatalog) and not is_first_version(self.model_config):
            self.catalog.vf_head_config.output_layer_dim = self.catalog.num_atoms
        super().setup()

    def _forward_exploration(self, batch: Batch, t: int = 0) -> Batch:
        epsilon = self.epsilon_schedule.update(t)
        with torch.no_grad():
            out = self.compute_q_values(batch)
        values = out[keys.QF_PREDS]
        actions = epsilon_greedy(
            values.flatten(end_dim=-2).float().numpy(force=True), float(epsilon)
        )
        states = {name: out[name] for name in out.keys() & {STATE_OUT}}
        chosen = torch.as_tensor(actions).to(values.device, torch.int64).reshape(values.shape[:-1])
        return {Columns.ACTIONS: chosen, **states}

    def _forward_train(self, batch: Batch) -> Batch:
        forward = self._over_sequences if STATE_IN in batch else self._over_transitions
        out, next_q, target = forward(batch)
        out[keys.QF_TARGET_NEXT_PREDS] = target[keys.QF_PREDS]
        if keys.QF_PROBS in target:
            out[keys.QF_TARGET_NEXT_PROBS] = target[keys.QF_PROBS]
        return out if next_q is None else out | {keys.QF_NEXT_PREDS: next_q}

    def _over_transitions(self, batch: Batch) -> tuple[Batch, Tensor | None, Batch]:
        """The online outputs, the online values after each step, and the target's outputs there."""
        following = {OBS: batch[Columns.NEXT_OBS]}
        with torch.no_grad():
            next_q = self.compute_q_values(following)[keys.QF_PREDS] if self.uses_double_q else None
            target = self.forward_target(following)
        return self.compute_q_values({OBS: batch[OBS]}), next_q, target

    def _over_sequences(self, batch: Batch) -> tuple[Batch, Tensor | None, Batch]:
        """As `_over_transitions`. Each network reads T + 1 observations from the stored state."""
        seen = tree.map_structure(
            lambda first, later: torch.cat([first[:, :1], later], 1),
            batch[OBS],
            batch[Columns.NEXT_OBS],
        )
        inputs = seen, batch[STATE_IN], batch[Columns.LOSS_MASK].sum(1) + 1
        with torch.no_grad():
            target = unrolled(self.forward_target, *inputs)
        online = unrolled(self.compute_q_values, *inputs, batch.get(BURN_IN))
        next_q = online[keys.QF_PREDS][:, 1:].detach() if self.uses_double_q else None
        return _steps(online, slice(-1)), next_q, _steps(target, slice(1, None))

    def _qf_forward_helper(self, batch: Batch, encoder: Any, head: Any) -> Batch:
        """The outputs of the online or the target network. A dueling `head` is a dict of two."""
        allowed = None
        if isinstance(self.catalog, OwnInput):
            allowed = self.catalog.allowed(batch[OBS])
            batch = {**batch, OBS: torch.as_tensor(self.catalog.network_input(batch[OBS]))}
        encoded = encode(encoder, batch)
        out = {STATE_OUT: encoded[STATE_OUT]} if STATE_OUT in encoded else {}

        # For each action, its value or the logits of its atoms.
        scores = apply_head(head["af"] if self.uses_dueling else head, encoded[ENCODER_OUT])
        if self.uses_dueling or self.num_atoms > 1:
            scores = torch.unflatten(scores, -1, (-1, self.num_atoms))
        if self.uses_dueling:
            scores = _dueling(apply_head(head["vf"], encoded[ENCODER_OUT]), scores, allowed)
        if self.num_atoms == 1:
            out[keys.QF_PREDS] = scores.squeeze(-1) if self.uses_dueling else scores
        else:
            atoms = torch.linspace(self.v_min, self.v_max, self.num_atoms, device=scores.device)
            probs = scores.softmax(-1)
            out |= {keys.ATOMS: atoms, keys.QF_LOGITS: scores, keys.QF_PROBS: probs}
            out[keys.QF_PREDS] = probs @ atoms
        return out if allowed is None else _masked(out, allowed)


class TeamMemberModule(DQNModule):
    """An agent's network in QMIX. It takes Dict, Tuple and discrete observations as they are."""

    _takes_any_observation = True

    def _forward_train(self, batch: Batch) -> Batch:
        """A team's batch has the observations after its steps in `obs` too."""

        def values(forward: Callable[[Batch], Batch]) -> Any:
            if STATE_IN not in batch:
                return forward(batch)[keys.QF_PREDS]
            inputs = batch[OBS], batch[STATE_IN], batch[Columns.SEQ_LENS]
            return unrolled(forward, *inputs)[keys.QF_PREDS]

        with torch.no_grad():
            target = values(self.forward_target)
        return {keys.QF_PREDS: values(self.compute_q_values), keys.QF_TARGET_NEXT_PREDS: target}


def epsilon_greedy(values: Array, epsilon: float) -> Array:
    """An action for each row of `values`. One whose value is -inf is taken only if all are."""
    # The global generator is what RLlib seeds for each runner.
    draws = np.random.random(len(values)) if epsilon else np.ones(len(values))  # noqa: NPY002
    return _choose(values, draws, epsilon)


@kernel
def _choose(values: Array, draws: Array, epsilon: float) -> Array:
    """A draw below `epsilon` is uniform there, so it also picks the random action."""
    actions = np.empty(len(values), np.int32)
    for row in range(len(values)):
        actions[row] = values[row].argmax()
        if draws[row] < epsilon:
            allowed = np.flatnonzero(values[row] != -np.inf)
            place = int(draws[row] / min(epsilon, 1.0) * len(allowed))
            if place < len(allowed):
                actions[row] = allowed[place]
    return actions


def _steps(out: Batch, steps: slice) -> Batch:
    return out | {name: out[name][:, steps] for name in BY_STEP & out.keys()}


def _dueling(value: Tensor, advantages: Tensor, allowed: Tensor | None) -> Tensor:
    """V + A - mean(A) over the allowed actions, for each atom (Wang et al., 2016)."""
    if value.shape[-1] != advantages.shape[-1]:  # One value for all atoms cancels in the softmax.
        return value[..., None] + advantages
    if allowed is None:
        mean = advantages.mean(-2, keepdim=True)
    else:
        total = advantages.where(allowed[..., None], 0.0).sum(-2, keepdim=True)
        mean = total / allowed.sum(-1).clamp(min=1)[..., None, None]
    return value[..., None, :] + advantages - mean


def _masked(out: Batch, allowed: Tensor) -> Batch:
    stuck = ~allowed.any(-1, keepdim=True)
    out[keys.QF_PREDS] = out[keys.QF_PREDS].masked_fill(~allowed, -torch.inf).masked_fill(stuck, 0)
    if keys.ATOMS in out:
        zero = _point_mass_at_zero(out[keys.ATOMS])
        out[keys.QF_PROBS] = zero.where(stuck[..., None], out[keys.QF_PROBS])
    return out


def _point_mass_at_zero(atoms: Tensor) -> Tensor:
    """The distribution over evenly spaced `atoms` that stands for a return of exactly 0."""
    nearest = atoms.new_zeros(()).clamp(atoms[0], atoms[-1])
    weights: Tensor = 1 - (atoms - nearest).abs() / (atoms[1] - atoms[0])
    return weights.clamp(min=0)
