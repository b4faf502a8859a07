"""Who played a game: the agent and the network that its metadata names."""

import hashlib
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


def read_id(value: Any) -> str:
    r"""The id that a metadata value stands for. A pickle is parsed, and never run.

    >>> read_id(7), read_id(b"alice"), read_id(b"\x80\x04\x8c\x03bob\x94."), read_id(None)
    ('7', 'alice', 'bob', 'other')
    """
    if isinstance(value, bytes) and len(value) <= _LONGEST:
        pickled = _pickled_string(value)
        value = value.decode(errors="surrogateescape") if pickled is None else pickled
    elif isinstance(value, numbers.Real):
        value = str(value)
    usable = isinstance(value, str) and 0 < len(value) <= _LONGEST and value.isprintable()
    return str(value) if usable else UNKNOWN


def digest(name: str) -> int:
    """A number that stands for an id in a typed column."""
    hashed = hashlib.blake2b(name.encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "little", signed=True)


def _pickled_string(data: bytes) -> str | None:
    if not data.endswith(b"."):
        return None
    try:
        operations = (step for step in pickletools.genops(data) if step[0].name not in _FRAMING)
        (first, text, _), (second, _, position) = itertools.islice(operations, 2)
    except (ValueError, OverflowError, Warning):
        return None
    whole = second.name == "STOP" and position == len(data) - 1
    return str(text) if whole and first.name in _STRINGS else None
