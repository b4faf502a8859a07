"""What a class needs in order to pass for one of RLlib's buffers."""

import warnings
from abc import ABCMeta
from collections.abc import Mapping
from typing import Any

from ray.rllib.utils.replay_buffers import (
    MultiAgentEpisodeReplayBuffer,
    MultiAgentReplayBuffer,
)

from ..core import subclasses
from .metrics import keep_only

# RLlib's own buffers call these, and its users override them. Ours have no such steps.
_UNCALLED_HOOKS = (
    "_add_single_batch", "_add_to_underlying_buffer", "_encode_sample",
    "_maybe_split_into_policy_batches", "_sample_batch", "_sample_episodes", "_sample_independent",
    "_sample_proportional", "_sample_synchonized",
)  # fmt: skip


class AnswersToItsName(ABCMeta):
    """Makes a buffer class act as its own name under ``in`` and ``==``.

    RLlib turns a buffer's type into a class and later evaluates ``"EpisodeReplayBuffer" in
    type``, which raises for any ordinary class. Its SAC accepts only a type that equals one of
    four names. A user's subclass answers to the name of the class of ours that it extends.
    """

    def __init__(cls, name: str, bases: Any, members: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(name, bases, dict(members), **kwargs)
        for hook in sorted(members.keys() & _UNCALLED_HOOKS):
            warnings.warn(
                f"{name}.{hook} is never called, because it is a private step of RLlib's own "
                "buffers. Override add or sample instead.",
                stacklevel=2,
            )

    def __contains__(cls, part: object) -> bool:
        return isinstance(part, str) and part in subclasses.own_class(cls).__name__

    def __eq__(cls, other: object) -> bool:
        return cls is other or (
            isinstance(other, str) and other == subclasses.own_class(cls).__name__
        )

    __hash__ = ABCMeta.__hash__


class BatchBufferBase(MultiAgentReplayBuffer, metaclass=AnswersToItsName):
    """RLlib's batch buffer, with its private `_num_added` kept in the backend."""

    _backend: Any

    @property
    def _num_added(self) -> int:
        return int(self._backend.env_steps)

    @_num_added.setter
    def _num_added(self, env_steps: int) -> None:
        self._backend.env_steps = int(env_steps)


class EpisodeBufferBase(MultiAgentEpisodeReplayBuffer, metaclass=AnswersToItsName):
    """Feeds the metrics logger of RLlib's episode buffers."""

    def _log_metrics(self, adding: dict[str, Any], sampling: dict[str, Any] | None) -> None:
        self._update_add_metrics(**adding)
        if sampling is not None:
            self._update_sample_metrics(**sampling)
        named = adding["agent_to_num_steps_added"] | adding["module_to_num_steps_added"]
        keep_only(self.metrics.stats, named)
