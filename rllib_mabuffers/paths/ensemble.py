"""`EnsembleReplayBuffer`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ..core import Array, Data, kernel, options
from .fields import Field
from .plain import PathReplayBuffer

_SUNRISE_ARGUMENTS = ("num_ensemble", "log_dir", "env_info_sizes")


class EnsembleReplayBuffer(PathReplayBuffer):
    """Replay for a bootstrapped ensemble: batches carry `masks`, one float32 for each member.

    A transition's mask is fixed when it is added. It is `mask=` or `path["masks"]` where given.
    Otherwise each member's bit is drawn, and one is set at random if all are 0.

    It takes the arguments of `PathReplayBuffer`, and:

    Args:
        num_ensemble: The number of members.
        mask_probability: The chance that a drawn bit is 1.

    Example:
        >>> buffer = EnsembleReplayBuffer(1000, num_ensemble=3)
        >>> buffer.add_sample([0.0], [0.5], 1.0, [1.0], False, mask=[1, 0, 1])
        >>> buffer.random_batch(1)["masks"]
        array([[1., 0., 1.]], dtype=float32)
    """

    _own_keys = ("masks",)
    _own_options = ("num_ensemble", "mask_probability")

    def __init__(
        self,
        max_replay_buffer_size: int | float | str,
        observation_dim: int | None = None,
        action_dim: int | None = None,
        env_info_sizes: Mapping[str, int] | None = None,
        seed: int | None = None,
        *,
        num_ensemble: int,
        mask_probability: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self._members = options.integer("num_ensemble", num_ensemble, 1, options.MOST_STEPS)
        self._probability = options.number("mask_probability", mask_probability, 0.0, 1.0)
        self._masks = Field("masks", self._members)
        super().__init__(
            max_replay_buffer_size, observation_dim, action_dim, env_info_sizes, seed, **kwargs
        )
        self._backend.options |= {
            "num_ensemble": self._members,
            "mask_probability": self._probability,
        }
        self._backend.widths["masks"] = self._members

    @classmethod
    def for_env(
        cls, size: int | float | str | None = None, env: Any = None, *args: Any, **kwargs: Any
    ) -> Self:
        """As `PathReplayBuffer.for_env`, or with SUNRISE's order of arguments.

        That order is ``(size, env, num_ensemble, log_dir, env_info_sizes)``. A third argument that
        is a dict or None is `env_info_sizes`, and any other is `num_ensemble`.
        """
        if args and not (args[0] is None or isinstance(args[0], Mapping)):
            for name, value in zip(_SUNRISE_ARGUMENTS, args, strict=False):
                if name in kwargs:
                    raise ValueError(f"{name} is given twice, by position and by keyword")
                kwargs[name] = value
            if len(args) > len(_SUNRISE_ARGUMENTS):
                raise ValueError(f"for_env takes only {_SUNRISE_ARGUMENTS} by position after env")
            args = ()
        return super().for_env(size, env, *args, **kwargs)

    def add_sample(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminal: Any,
        mask: Any = None,
        **kwargs: Any,
    ) -> None:
        """Store a copy of one step, with `mask` or else a drawn one."""
        given = (observation, action, reward, next_observation, terminal)
        data = self._read_step(given, kwargs)
        if mask is not None:
            data["masks"] = _checked(self._masks.step(mask))
        self._store(data, 1)

    def _read_path(self, path: Mapping[str, Any]) -> tuple[Data, int]:
        data, count = super()._read_path(path)
        if count and path.get("masks") is not None:
            data["masks"] = _checked(self._masks.column(path["masks"]))
        return data, count

    def _store(self, data: Data, count: int) -> None:
        if "masks" in data:
            super()._store(data, count)
        else:
            self._store_all([(data, count)])

    def _store_all(self, pieces: list[tuple[Data, int]]) -> None:
        rng = self._backend.rng
        with self._backend.guard:
            before = rng.bit_generator.state
            for data, count in pieces:
                if "masks" not in data:
                    uniforms = rng.random((count, self._members + 1))
                    data["masks"] = _masks_from(uniforms, self._probability)
            try:
                super()._store_all(pieces)
            except BaseException:  # A refused call must not change later draws either.
                rng.bit_generator.state = before
                raise


def _checked(masks: Array) -> Array:
    fit = (masks >= 0) & (masks <= np.finfo(np.float32).max)
    if not fit.all():
        raise ValueError(f"'masks' must be finite and not negative, got {masks[~fit][0]}")
    return masks.astype(np.float32, copy=False)


@kernel
def _masks_from(uniforms: Array, probability: float) -> Array:
    """A bootstrap mask from each row of `uniforms`, which has one more number than members.

    The last number picks the member to set if no bit came out as 1. Every row has it, needed or
    not, so that masks do not depend on how steps are grouped into calls.
    """
    members = uniforms.shape[1] - 1
    masks = np.empty((len(uniforms), members), np.float32)
    for row in range(len(masks)):
        ones = 0
        for member in range(members):
            bit = uniforms[row, member] < probability
            masks[row, member] = bit
            ones += bit
        if not ones:
            masks[row, min(int(uniforms[row, members] * members), members - 1)] = 1.0
    return masks
