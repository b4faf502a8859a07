"""Who played a game: the agent and the network that its metadata names."""

import itertools
import numbers
import pickletools
from typing import Any

UNKNOWN = "other"

_LONGEST = 1024
_FRAMING = frozenset({"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"})
_STRINGS = frozenset(
    {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "STRING", "SHORT_BINSTRING", "BINSTRING"}
)
_INTEGERS = frozenset({"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4"})


def read_id(value: Any) -> str:
    r"""The id that a metadata value stands for. A pickle is parsed, and never run.

    >>> read_id(7), read_id(b"alice"), read_id(b"\x80\x04\x8c\x03bob\x94."), read_id(None)
    ('7', 'alice', 'bob', 'other')
    >>> read_id(b"\x80\x04K\x07.")
    '7'
    """
    if isinstance(value, bytes) and len(value) <= _LONGEST:
        pickled = _pickled_id(value)
        value = value.decode(errors="surrogateescape") if pickled is None else pickled
    elif isinstance(value, numbers.Real):
        value = str(value)
    usable = isinstance(value, str) and 0 < len(value) <= _LONGEST and value.isprintable()
    return str(value) if usable else UNKNOWN


def _pickled_id(data: bytes) -> str | None:
    """The text of the one string or integer that `data` is a pickle of, if it is."""
    if not data.endswith(b"."):
        return None
    try:
        operations = (step for step in pickletools.genops(data) if step[0].name not in _FRAMING)
        (first, value, _), (second, _, position) = itertools.islice(operations, 2)
    except (ValueError, OverflowError, Warning):
        return None
    whole = second.name == "STOP" and position == len(data) - 1
    # Plain text can be an integer's pickle by chance, as "Jimmy." is. It is then meant as text.
    is_text = data.decode(errors="surrogateescape").isprintable()
    is_integer = first.name in _INTEGERS and type(value) is int and not is_text
    return str(value) if whole and (first.name in _STRINGS or is_integer) else None
