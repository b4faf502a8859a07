"""Refusals and warnings that say where the trouble is."""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


def located(where: str, error: Exception) -> ValueError:
    """`error` as a refusal that starts by naming the policy, column or file."""
    return ValueError(f"{where}: {str(error).removeprefix(where + ': ')}")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn whatever a malformed state trips over into a refusal."""
    try:
        yield
    except ValueError as error:
        raise located(f"cannot read {what}", error) from error
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"cannot read {what}: it is malformed ({error!r})") from error


class Warner:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def __call__(self, topic: Hashable, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(message, stacklevel=2)
