"""SAC's networks. Checkpoints name these classes by this module's path."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import torch
from ray.rllib.algorithms.sac import sac_learner as keys
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch import torch_distribution as rllib
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.utils.numpy import MAX_LOG_NN_OUTPUT, MIN_LOG_NN_OUTPUT
from torch import Tensor, nn

from ..compat.layers import StaysInTrainingMode, apply_head, encode, weights_of
from .model_versions import is_first_version, versioned
from .observations import OwnInput, needs_own_input
from .returns import Batch
from .sac_loss import ALLOWED, NEXT_ALLOWED

OBS, ACTIONS = Columns.OBS, Columns.ACTIONS

_MASKED_LOGIT = -1e9  # Its probability is exactly 0, and unlike -inf it gives no NaN.


class GoalCatalog(OwnInput, SACCatalog):
    """Builds the networks for observations that RLlib's cannot take, such as a Dict with goals."""


class SquashedGaussian(rllib.TorchSquashedGaussian):
    """Actions are ``centre + radius * tanh(u)``, for a Gaussian u.

    Densities are those of tanh(u), so that a target entropy means the same whatever the bounds.
    """

    centre: Any = 0.0
    radius: Any = 1.0

    @classmethod
    def within(cls, space: gym.spaces.Box) -> type["SquashedGaussian"]:
        bounds = {"centre": (space.high + space.low) / 2, "radius": (space.high - space.low) / 2}
        return type(cls.__name__, (cls,), bounds)

    @classmethod
    def to_unit(cls, actions: Tensor) -> Tensor:
        centre, radius = actions.new_tensor(cls.centre), actions.new_tensor(cls.radius)
        return (actions - centre) / radius.where(radius > 0, 1.0)

    def to_deterministic(self) -> Any:
        return rllib.TorchDeterministic(self._squash(self.loc))

    @classmethod
    def draw(cls, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Actions that gradients flow through, and their log-densities."""
        mean, log_std = logits.chunk(2, -1)
        log_std = log_std.clamp(MIN_LOG_NN_OUTPUT, MAX_LOG_NN_OUTPUT)
        noise = torch.randn_like(mean)
        u = mean.addcmul(log_std.exp(), noise)
        # ln N(u) - ln(1 - tanh(u) ** 2), of which the first term has no gradient.
        constant = noise.square().mul_(-0.5).sub_(math.log(4 * math.sqrt(2 * math.pi)))
        log_probs = (constant - log_std).add(u + nn.functional.softplus(-2 * u), alpha=2)
        return cls._squash(u), log_probs.sum(-1)

    @classmethod
    def _squash(cls, sample: Tensor) -> Tensor:
        if cls is SquashedGaussian:
            return sample.tanh()
        return sample.new_tensor(cls.centre) + sample.new_tensor(cls.radius) * sample.tanh()

    def _unsquash(self, sample: Tensor) -> Tensor:
        return self.to_unit(sample).clamp(-1 + 1e-6, 1 - 1e-6).atanh()


class SACModule(StaysInTrainingMode, DefaultSACTorchRLModule):
    """RLlib's encoders and heads, with the outputs that `sac_loss` takes.

    It flattens observations with goals or masks itself, so that the buffer keeps their members
    apart. With a catalog of the user's, observations go to its encoders as they are.
    """

    _bounded: type[SquashedGaussian] | None = None
    """The distribution, if it scales actions to their bounds. Usually RLlib's runners do that."""

    def __init__(self, *args: Any, catalog_class: Any = None, **kwargs: Any) -> None:
        is_ours = catalog_class in (None, SACCatalog, GoalCatalog)
        self.finds_masks = is_ours and isinstance(kwargs.get("action_space"), gym.spaces.Discrete)
        if is_ours and needs_own_input(kwargs.get("observation_space")):
            catalog_class = GoalCatalog
        kwargs["model_config"] = versioned(kwargs.get("model_config"))
        super().__init__(*args, catalog_class=catalog_class, **kwargs)

    def setup(self) -> None:
        super().setup()
        if self.model_config.get("use_lstm") and not self.get_initial_state():
            raise ValueError("SAC's networks cannot be recurrent: remove use_lstm, or stack frames")
        if self.action_dist_cls is rllib.TorchSquashedGaussian:
            if not is_first_version(self.model_config):
                self._bounded = _for_bounds(self.action_space, self.model_config)
            self.action_dist_cls: Any = self._bounded or SquashedGaussian

    def _forward_inference(self, batch: Batch) -> Batch:
        return {Columns.ACTION_DIST_INPUTS: self._policy(batch)}

    def _forward_train(self, batch: Batch) -> Batch:
        now, after = {OBS: batch[OBS]}, {OBS: batch[Columns.NEXT_OBS]}
        if isinstance(self.action_space, gym.spaces.Discrete):
            return self._for_all_actions(now, after)
        inputs = self._policy(now)
        actions, log_probs = self._draw(inputs)
        with self._fixed_critics():
            q = self.compute_q_values(now | {ACTIONS: actions})
        with torch.no_grad():
            next_inputs = self._policy(after)
            next_actions, next_log_probs = self._draw(next_inputs)
            next_q = self.forward_target(after | {ACTIONS: next_actions})
        return self._critics(now | {ACTIONS: batch[ACTIONS]}) | {
            Columns.ACTION_DIST_INPUTS: inputs,
            keys.ACTION_DIST_INPUTS_NEXT: next_inputs,
            "q_curr": q,
            "logp_resampled": log_probs,
            keys.QF_TARGET_NEXT: next_q,
            "logp_next_resampled": next_log_probs,
        }

    def _for_all_actions(self, now: Batch, after: Batch) -> Batch:
        log_probs = self._policy(now).log_softmax(-1)
        with torch.no_grad():
            next_log_probs = self._policy(after).log_softmax(-1)
            next_q = self.forward_target(after, squeeze=False)
        out = self._critics(now, squeeze=False) | {
            keys.ACTION_PROBS: log_probs.exp(),
            keys.ACTION_LOG_PROBS: log_probs,
            keys.ACTION_PROBS_NEXT: next_log_probs.exp(),
            keys.ACTION_LOG_PROBS_NEXT: next_log_probs,
            keys.QF_TARGET_NEXT: next_q,
        }
        if (allowed := self._allowed(now)) is not None:
            out |= {ALLOWED: allowed, NEXT_ALLOWED: self._allowed(after)}
        return out

    def _policy(self, batch: Batch) -> Tensor:
        """The inputs of the action distribution. Where no action is allowed, all are as likely."""
        inputs = apply_head(self.pi, encode(self.pi_encoder, self._flat(batch))[ENCODER_OUT])
        allowed = self._allowed(batch)
        return inputs if allowed is None else inputs.masked_fill(~allowed, _MASKED_LOGIT)

    def _draw(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Actions that gradients flow through, and their log-densities."""
        if issubclass(kind := self.get_train_action_dist_cls(), SquashedGaussian):
            return kind.draw(inputs)  # type: ignore[no-any-return]
        distribution = kind.from_logits(inputs)
        actions = distribution.rsample()
        return actions, distribution.logp(actions)

    def _critics(self, batch: Batch, squeeze: bool = True) -> Batch:
        networks = {keys.QF_PREDS: (self.qf_encoder, self.qf)}
        if self.twin_q:
            networks[keys.QF_TWIN_PREDS] = self.qf_twin_encoder, self.qf_twin
        return {
            name: self._qf_forward_train_helper(batch, *own, squeeze=squeeze)
            for name, own in networks.items()
        }

    def _qf_forward_train_helper(
        self, batch: Batch, encoder: Any, head: Any, squeeze: bool = True
    ) -> Any:
        batch = self._flat(batch)
        if self._bounded is not None:
            batch = {**batch, ACTIONS: self._bounded.to_unit(batch[ACTIONS])}
        own_encoder, own_head = (
            functools.partial(encode, encoder),
            functools.partial(apply_head, head),
        )
        return super()._qf_forward_train_helper(batch, own_encoder, own_head, squeeze=squeeze)

    @contextlib.contextmanager
    def _fixed_critics(self) -> Iterator[None]:
        """Within the block, gradients pass through the critics without reaching their weights."""
        critics = [online for online, _ in self.get_target_network_pairs()]
        trained = [weights for weights in weights_of(critics) if weights.requires_grad]
        for weights in trained:
            weights.requires_grad_(False)
        try:
            yield
        finally:
            for weights in trained:
                weights.requires_grad_(True)

    def _flat(self, batch: Batch) -> Batch:
        if not isinstance(self.catalog, OwnInput):
            return batch
        return {**batch, OBS: torch.as_tensor(self.catalog.network_input(batch[OBS]))}

    def _allowed(self, batch: Batch) -> Tensor | None:
        return self.catalog.allowed(batch[OBS]) if isinstance(self.catalog, OwnInput) else None


def _for_bounds(space: gym.spaces.Box, model_config: Any) -> type[SquashedGaussian] | None:
    """The distribution that scales actions to `space`, unless RLlib's runners do or none can."""
    if space.is_bounded():
        is_scaled_by_runners = model_config.get("normalize_actions", True)
        return None if is_scaled_by_runners else SquashedGaussian.within(space)
    if (space.low[space.bounded_below] != -1).any() or (space.high[space.bounded_above] != 1).any():
        raise ValueError(
            f"SAC would keep its actions in [-1, 1], since only some bounds of {space} are finite. "
            "Give every action finite bounds"
        )
    return None
