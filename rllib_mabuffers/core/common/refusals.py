"""Errors and warnings that say where the trouble is. To *refuse* is to raise `ValueError`."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class PickleRefused(ValueError):
    """Saving or loading would need pickle, and the caller has not allowed it."""

    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place} holds Python objects with no plain encoding. They need allow_pickle=True "
            "both to save and to load, and loading pickles can run code"
        )


def check_link(entry: Path, directory: Path) -> None:
    """Refuse an `entry` below `directory` if it is a symbolic link that leads out of there."""
    if not entry.is_symlink():
        return
    if not (target := Path(os.path.realpath(entry))).is_relative_to(os.path.realpath(directory)):
        raise ValueError(
            f"{str(entry)!r} is a link to {str(target)!r}, outside the directory that was given. "
            "If you trust the links, as in a Hugging Face cache, copy the directory with `cp -rL` "
            "and open the copy"
        )


def located(where: str, error: Exception) -> ValueError:
    """`error` as a refusal that starts by naming the policy, column or file."""
    return ValueError(f"{where}: {str(error).removeprefix(where + ': ')}")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn the exceptions that a malformed state or snapshot causes into a `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise located(f"cannot read {what}", error) from error
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"cannot read {what}: it is malformed ({error!r})") from error


def within_memory(arguments: str) -> Callable[[F], F]:
    """Make a sampling method name the `arguments` to lower when its result does not fit."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def sample(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except MemoryError as error:
                problem = str(error)  # Raised below, once the arrays made so far are freed.
            raise ValueError(f"the sample does not fit in memory; lower {arguments} ({problem})")

        return cast(F, sample)

    return decorate


class Warner:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def __call__(self, topic: Hashable, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(message, stacklevel=2)
