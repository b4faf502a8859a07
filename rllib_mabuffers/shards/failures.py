"""What each of Ray's errors says about the actor that was called."""

import enum

from ray import exceptions


class Fate(enum.Enum):
    """What a failed call means for the actor that was called."""

    OUT_OF_REACH = enum.auto()
    """The reply is lost, but the actor may be alive. The next call will tell."""
    DEAD = enum.auto()
    CANNOT_START = enum.auto()
    """A successor would fail in the same way."""


_FATES: dict[type[Exception], Fate] = {
    exceptions.ActorUnavailableError: Fate.OUT_OF_REACH,
    exceptions.ObjectLostError: Fate.OUT_OF_REACH,
    exceptions.RayActorError: Fate.DEAD,
    exceptions.OutOfMemoryError: Fate.DEAD,
    exceptions.NodeDiedError: Fate.DEAD,
    exceptions.WorkerCrashedError: Fate.DEAD,
    exceptions.ActorUnschedulableError: Fate.CANNOT_START,
    exceptions.ActorPlacementGroupRemoved: Fate.CANNOT_START,
    exceptions.RuntimeEnvSetupError: Fate.CANNOT_START,
}
"""An error has the fate of its nearest base class that is listed."""


def fate_of(error: Exception) -> Fate | None:
    """None if `error` is about the request or the caller, and not about losing the actor."""
    if getattr(error, "actor_init_failed", False):
        return Fate.CANNOT_START
    return next((_FATES[kind] for kind in type(error).__mro__ if kind in _FATES), None)
