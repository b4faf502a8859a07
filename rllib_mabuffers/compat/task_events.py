"""Keeps frequent calls to RLlib's actors out of Ray's record of tasks.

Ray's `gcs_server` keeps an event of about 3 kB for every actor call, up to 100,000 of them. RLlib
creates its actors itself, so the option can only be set on the methods of their classes.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import ray

F = TypeVar("F", bound=Callable[..., Any])


def unrecorded(method: F) -> F:
    """Decorate an actor's method so that calling it remotely leaves no task event."""
    return cast(F, ray.method(enable_task_events=False)(method))


class UnrecordedCalls:
    """Turns off task events for a runner or learner. It must come before it among the bases.

    Ray 2.61 makes all of a group's calls through `apply`. Ray 2.49 calls a method that is given by
    name directly, so such a method needs the decorator as well.
    """

    @unrecorded
    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return super().apply(func, *args, **kwargs)  # type: ignore[misc]
