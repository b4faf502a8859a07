"""What every buffer has: a lock, a random generator, and a state."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .common import options
from .common.dumps import Dump, freeze, thaw
from .common.errors import reading
from .common.guard import Guard, signals_waiting
from .snapshot import atomic, snapshots


class Buffer:
    """The base of every front. A front dumps and restores its contents; the rest is here."""

    def _start(self, settings: dict[str, Any], seed: Any) -> None:
        """Set up. `settings` are plain constructor arguments that rebuild this buffer."""
        seed = options.optional_integer("seed", seed, low=0)
        self._settings = settings | {"seed": seed}
        self._guard = Guard()
        """Entered for every change. Reading needs only its lock."""
        # The global generator is what RLlib's `debugging(seed=...)` seeds.
        entropy = np.random.randint(2**31, size=4) if seed is None else seed  # noqa: NPY002
        self._rng = np.random.default_rng(entropy)

    def _dump(self) -> Dump:
        """The contents, under names other than those of `_whole_dump`."""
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
        with self._guard:
            state: dict[str, Any] = freeze(self._whole_dump())
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of `state`; of more than fit, the newest.

        The buffer keeps its own options. If the state is refused, nothing changes.
        """
        with reading("the state"):
            self._adopt(thaw(dict(state)))

    def save(self, path: snapshots.Path, *, allow_pickle: bool = False) -> None:
        """Write a snapshot that `rllib_mabuffers.load` opens.

        A crash or a full disk leaves the previous file at `path` whole. Other threads wait
        while rows are written, and so do signal handlers. Objects with no plain encoding need
        `allow_pickle`.
        """
        with signals_waiting(), atomic.replacing(path) as file, self._guard:
            snapshots.write(file, self._whole_dump(), allow_pickle)

    def _load(self, path: snapshots.Path, *, allow_pickle: bool = False) -> None:
        """As `set_state`, from a snapshot."""
        with snapshots.opened(path, allow_pickle) as dump:
            self._adopt(dump)

    @classmethod
    def _from_dump(cls, dump: Dump, overrides: Mapping[str, Any]) -> "Buffer":
        """The buffer in `dump`, with the options in `overrides` replaced."""
        cls._check_options(overrides)
        buffer = cls(**options_for_loading(dump["options"], overrides))
        buffer._adopt_loaded(dump, overrides)
        return buffer

    @classmethod
    def _check_options(cls, names: Iterable[str]) -> None:
        """Refuse those that the constructor neither takes nor warns about itself."""
        known = inspect.signature(cls).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
            for name in names:
                if name not in known:
                    raise ValueError(f"{cls.__name__} has no option {name!r}; it has {list(known)}")

    def _adopt_loaded(self, dump: Dump, overrides: Mapping[str, Any]) -> None:
        """Fill a buffer that `options_for_loading` made. A new seed replaces the random state."""
        if "seed" in overrides:
            dump = dump | {"random": self._whole_dump()["random"]}
        else:
            self._settings["seed"] = dump["options"]["seed"]
        self._adopt(dump)

    def _whole_dump(self) -> Dump:
        random = dict(self._rng.bit_generator.state)
        random["state"] = {key: hex(value) for key, value in random["state"].items()}
        return {
            "format_version": snapshots.FORMAT_VERSION,
            "class": self._public_name(),
            "options": self._settings,
            "random": random,
            **self._dump(),
        }

    def _adopt(self, dump: Dump) -> None:
        snapshots.check_version(dump)
        bits: Any = np.random.PCG64(0)
        counters = {key: int(value, 16) for key, value in dump["random"]["state"].items()}
        bits.state = dump["random"] | {"state": counters}
        adopt = self._restore(dump)
        with self._guard:
            adopt()
            self._rng.bit_generator.state = bits.state

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.get_state())


def options_for_loading(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Saved options with `overrides`, in either spelling, in their place."""
    kept = {k: v for k, v in saved.items() if f"prioritized_replay_{k}" not in overrides}
    return {**kept, "seed": 0, **overrides}  # A seed of None would draw on the global generator.


def with_capacity_as(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`load` calls the size `capacity` for every class. This gives it the constructor's `name`."""
    if "capacity" in overrides and name in overrides:
        raise ValueError(f"capacity and {name} are the same option; give one of them")
    return {name if key == "capacity" else key: value for key, value in overrides.items()}


def _rebuild(kind: type[Buffer], state: dict[str, Any]) -> Buffer:
    return kind._from_dump(thaw(state), {})
