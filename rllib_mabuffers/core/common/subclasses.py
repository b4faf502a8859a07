"""Tells this package's classes from those that users derive from them."""

from typing import Any

_PACKAGE = __name__.partition(".")[0] + "."


def own_class(kind: type) -> Any:
    """The class of this package that `kind` is, or the nearest one that it extends."""
    return next(base for base in kind.__mro__ if is_own(base))


def is_own(kind: type) -> bool:
    return kind.__module__.startswith(_PACKAGE)


def overrides(kind: type, *methods: str) -> bool:
    """Whether a user's class `kind` replaces any of the `methods` that it inherits from ours."""
    ours = own_class(kind)
    return any(getattr(kind, name, None) is not getattr(ours, name, None) for name in methods)
