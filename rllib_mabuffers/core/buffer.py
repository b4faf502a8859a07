"""What every buffer has: a lock, a random generator, and a state."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import options
from .errors import reading
from .stream import Dump, freeze, thaw

FORMAT_VERSION = 1
"""Of states and snapshots. Raise it with any change that older releases would misread."""


class Buffer:
    """The base of every front. A front dumps and restores its contents; the rest is here."""

    def _start(self, settings: dict[str, Any], seed: Any) -> None:
        """Set up. `settings` are plain constructor arguments that rebuild this buffer."""
        seed = options.optional_integer("seed", seed, low=0)
        self._settings = settings | {"seed": seed}
        self._lock = threading.RLock()
        # The global generator is what RLlib's `debugging(seed=...)` seeds.
        entropy = np.random.randint(2**31, size=4) if seed is None else seed  # noqa: NPY002
        self._rng = np.random.default_rng(entropy)

    def _dump(self) -> Dump:
        """The contents. Tables go in a list under "tables"."""
        raise NotImplementedError

    def _restore(self, dump: Dump) -> Callable[[], None]:
        """Read the contents of `dump`, changing nothing; return the step that adopts them."""
        raise NotImplementedError

    @classmethod
    def _public_name(cls) -> str:
        """The name of this package's class that `cls` is or extends."""
        package = __name__.partition(".")[0] + "."
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith(package))

    def get_state(self) -> dict[str, Any]:
        """A copy of everything held, as plain values and bytes."""
        with self._lock:
            state: dict[str, Any] = freeze(self._whole_dump())
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of `state`; of more than fit, the newest.

        The buffer keeps its own options. If the state is refused, nothing changes.
        """
        with reading("the state"):
            self._adopt(thaw(dict(state)))

    def _whole_dump(self) -> Dump:
        generator = self._rng.bit_generator.state["state"]
        return {
            "format_version": FORMAT_VERSION,
            "class": self._public_name(),
            "options": self._settings,
            "random": {key: hex(value) for key, value in generator.items()},
            **self._dump(),
        }

    def _adopt(self, dump: Dump) -> None:
        check_version(dump)
        bits: Any = np.random.PCG64(0)
        bits.state |= {"state": {key: int(value, 16) for key, value in dump["random"].items()}}
        adopt = self._restore(dump)
        with self._lock:
            adopt()
            self._rng.bit_generator.state = bits.state

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._settings, self.get_state())


def check_version(dump: Dump) -> None:
    """Refuse a dump that this release cannot be sure to read correctly."""
    version = dump.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError("it is not from rllib_mabuffers: it has no format version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, newer than this release reads "
            f"({FORMAT_VERSION}); upgrade rllib_mabuffers"
        )


def _rebuild(kind: type[Buffer], settings: dict[str, Any], state: dict[str, Any]) -> Buffer:
    buffer = kind(**settings)
    buffer.set_state(state)
    return buffer
