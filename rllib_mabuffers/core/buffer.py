"""What every public buffer has: a lock, a random generator, a beta schedule, and saving.

Pickles of released versions name `_rebuild` and `_blank` by this module's path.
"""

import contextlib
import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, TypeVar

import numpy as np

from . import snapshot as snapshots
from .common import options
from .common.dumps import Dump, freeze, thaw
from .common.guard import Guard, signals_waiting
from .common.refusals import reading
from .common.subclasses import own_class
from .history import History
from .store import Query


class LearnerScope(threading.local):
    """What a learner needs of the samples that it draws through a buffer's public methods.

    Within ``with scope(query):``, this thread's samples take the query's `groups`, `placement`,
    `stack` and `is_trimmed`. They are not arguments, as a user's subclass may spell out RLlib's.
    """

    query: Query | None = None

    @contextlib.contextmanager
    def __call__(self, query: Query) -> Iterator[None]:
        before, self.query = self.query, query
        try:
            yield
        finally:
            self.query = before

    def __reduce__(self) -> tuple[Any, ...]:
        return LearnerScope, ()


class Backend:
    """The internal state of a public buffer. Each front extends this class, and users never see it.

    The public class only checks and translates arguments. That keeps its methods few, and leaves
    its attribute names to users' subclasses.

    Args:
        kind: The class of the buffer.
        settings: Plain constructor arguments that rebuild the buffer, except for the seed.
    """

    def __init__(self, kind: type, settings: Mapping[str, Any], seed: Any) -> None:
        seed = options.optional_integer("seed", seed, low=0)
        self.class_name: str = own_class(kind).__name__
        self.options = {**settings, "seed": seed}
        self.functions: dict[str, Any] = {}
        """Constructor arguments that hold functions. A pickle has them, and a dump does not."""
        self.guard: Any = Guard()
        """Entered for every change. Reading needs only `guard.lock`."""
        self.history, self.for_learner = History(), LearnerScope()
        # The global generator is what RLlib's `debugging(seed=...)` seeds.
        entropy = np.random.randint(2**31, size=4) if seed is None else seed  # noqa: NPY002
        self.rng = np.random.default_rng(entropy)
        self._child_numbers = itertools.count()
        _backends.add(self)

    @staticmethod
    def rebuilt(kind: Any, dump: Dump, overrides: Mapping[str, Any]) -> Any:
        """A buffer of class `kind` with the contents and options of `dump`.

        `overrides` replace saved options, and saved contents of the same name. The key `capacity`
        stands for the constructor's first argument, whatever its name.
        """
        known = inspect.signature(kind).parameters
        size = next(iter(inspect.signature(own_class(kind)).parameters))
        if size != "capacity" and {size, "capacity"} <= overrides.keys():
            raise ValueError(f"capacity and {size} are the same option; give one of them")
        overrides = {
            size if name == "capacity" else name: value for name, value in overrides.items()
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
            for name in overrides.keys() - known.keys():
                raise ValueError(f"{kind.__name__} has no option {name!r}; it has {list(known)}")
        buffer = kind(**options.for_loading(dump["options"], overrides))
        dump = {key: entry for key, entry in dump.items() if key not in overrides}
        backend_of(buffer).resume(dump, keep_seed="seed" in overrides)
        return buffer

    def seed_for_child(self) -> list[int]:
        """A seed for a child process's copy of the buffer, which differs on every call.

        Otherwise all workers of a torch `DataLoader` would draw the same samples, in every epoch.
        Our own generator does not advance.
        """
        state = self.rng.bit_generator.state["state"]
        return [state["state"], state["inc"], next(self._child_numbers)]

    def reseed(self, seed: list[int]) -> None:
        self.rng = np.random.default_rng(seed)

    def beta(self, given: Any = None) -> float:
        """The importance-sampling exponent now. `given`, a number or schedule, overrides ours."""
        schedule = self.options["beta"] if given is None else options.schedule("beta", given)
        return (
            options.value_at(schedule, self._steps_added())
            if isinstance(schedule, list)
            else schedule
        )

    def dump(self) -> Dump:
        """The buffer's whole state. It refers to live storage, so use it under the lock."""
        return {
            "format_version": snapshots.FORMAT_VERSION,
            "class": self.class_name,
            "options": self.options,
            "random": self._dump_generator(),
            **self._dump_contents(),
        }

    def restore(self, dump: Dump) -> None:
        """Replace the contents with those of `dump`, or refuse it and change nothing."""
        dump = snapshots.migrated(dump)
        bits: Any = np.random.PCG64(0)
        counters = {key: int(value, 16) for key, value in dump["random"]["state"].items()}
        bits.state = dump["random"] | {"state": counters}
        commit = self._stage_contents(dump)
        with self.guard:
            commit()
            self.rng.bit_generator.state = bits.state

    def resume(self, dump: Dump, *, keep_seed: bool) -> None:
        """As `restore`, for a new buffer.

        With `keep_seed` the buffer keeps its own seed and generator state. Otherwise it takes both
        from the dump.
        """
        if keep_seed:
            dump = dump | {"random": self._dump_generator()}
        else:
            self.options["seed"] = dump["options"]["seed"]
        self.restore(dump)

    def get_state(self) -> dict[str, Any]:
        with self.guard:
            state: dict[str, Any] = freeze(self.dump())
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        with reading("the state"):
            self.restore(thaw(dict(state)))

    def save(self, path: snapshots.Path, allow_pickle: bool) -> None:
        with signals_waiting(), snapshots.replacing(path) as file, self.guard:
            snapshots.write(file, self.dump(), allow_pickle)

    def load(self, path: snapshots.Path, allow_pickle: bool) -> None:
        with snapshots.opened(path, allow_pickle) as dump:
            self.restore(dump)

    def _steps_added(self) -> int:
        """The step count at which a schedule of beta is evaluated."""
        raise NotImplementedError

    def _dump_contents(self) -> Dump:
        """The front's own entries of a dump."""
        raise NotImplementedError

    def _stage_contents(self, dump: Dump) -> Callable[[], None]:
        """Validate the front's entries of `dump`. Returns a function that commits them."""
        raise NotImplementedError

    def _dump_generator(self) -> Dump:
        state = dict(self.rng.bit_generator.state)
        return state | {"state": {key: hex(value) for key, value in state["state"].items()}}


_backends: weakref.WeakSet[Backend] = weakref.WeakSet()
_forking = threading.local()


def _choose_seeds_before_fork() -> None:
    _forking.seeds = [(backend, backend.seed_for_child()) for backend in list(_backends)]


def _reseed_after_fork() -> None:
    for backend, seed in vars(_forking).pop("seeds", ()):
        backend.reseed(seed)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_choose_seeds_before_fork,
        after_in_parent=lambda: vars(_forking).clear(),
        after_in_child=_reseed_after_fork,
    )

B = TypeVar("B", bound=Backend)


class Buffer(Generic[B]):
    """The base of every public buffer."""

    _backend: B

    def get_state(self) -> dict[str, Any]:
        """A copy of everything held, as plain values and bytes."""
        return self._backend.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of `state`. If it has more than fit, the newest stay.

        The buffer keeps its own options. If the state is refused, nothing changes.
        """
        self._backend.set_state(state)

    def save(self, path: snapshots.Path, *, allow_pickle: bool = False) -> None:
        """Write a snapshot that `rllib_mabuffers.load` opens.

        A crash or a full disk leaves the previous file at `path` whole. Other threads wait
        while rows are written, and so do signal handlers. Objects with no plain encoding need
        `allow_pickle`.
        """
        self._backend.save(path, allow_pickle)

    def __backend__(self) -> B:
        """The protocol behind `backend_of`."""
        return self._backend

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has the options, the state, and any attributes that a user has added.

        One that `multiprocessing` makes to start a child process also has a seed for that child.
        """
        blank_args = type(self), self._backend.options | self._backend.functions
        own_attributes = vars(_blank(own_class(type(self)), blank_args[1]))
        added = {name: value for name, value in vars(self).items() if name not in own_attributes}
        child_seed = [] if get_spawning_popen() is None else [self._backend.seed_for_child()]
        return _blank, blank_args, (added, self.get_state(), *child_seed)

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        attributes, state, *child_seed = pickled
        vars(self).update(attributes)
        if state is not None:
            self.set_state(state)
        if child_seed:
            self._backend.reseed(*child_seed)


def backend_of(buffer: Buffer[B]) -> B:
    """The one way for the rest of this package, such as an algorithm, to get inside a buffer."""
    return buffer.__backend__()


def _blank(kind: Any, settings: Mapping[str, Any]) -> Any:
    """An empty buffer. As with any pickle, the constructor of a user's subclass is not called."""
    buffer = kind.__new__(kind)
    own_class(kind).__init__(buffer, **options.for_loading(settings, {}))
    backend_of(buffer).options["seed"] = settings["seed"]
    return buffer


def _rebuild(kind: Any, state: dict[str, Any]) -> Any:
    """The first release's pickles call this."""
    return Backend.rebuilt(kind, thaw(state), {})
