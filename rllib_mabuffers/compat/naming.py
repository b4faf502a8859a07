"""Gets a class accepted where RLlib looks at `replay_buffer_config["type"]` as a string."""

from abc import ABCMeta
from typing import Any


class AnswersToItsName(ABCMeta):
    """Makes a buffer class act as its own name under ``in`` and ``==``.

    RLlib turns a buffer's type into a class and later evaluates ``"EpisodeReplayBuffer" in
    type``, which raises for any ordinary class. Its SAC accepts only a type that equals one of
    four names. A user's subclass answers to the name of the class of ours that it extends.
    """

    def __contains__(cls: Any, part: object) -> bool:
        return isinstance(part, str) and part in cls._public_name()

    def __eq__(cls: Any, other: object) -> bool:
        return cls is other or (isinstance(other, str) and other == cls._public_name())

    __hash__ = ABCMeta.__hash__
