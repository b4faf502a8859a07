"""Refuses Parquet and Arrow IPC files whose column types can run code.

A file may name an *extension type* for a column. pyarrow hands such a column to whichever Python
class is registered under that name, starting as it opens the file, and Ray's classes unpickle.
pyarrow cannot open a file without doing so. Hence the names are read from the footer here, before
pyarrow sees the file.
"""

import base64
import re
import struct
from collections.abc import Iterator
from pathlib import Path

_PLAIN = {
    "arrow.bool8", "arrow.fixed_shape_tensor", "arrow.json", "arrow.opaque",
    "arrow.parquet.variant", "arrow.uuid", "arrow.variable_shape_tensor",
    "pandas.interval", "pandas.period",
}  # fmt: skip
"""The extension types that are known to run nothing from the file."""

RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_JSON_SHAPE = re.compile(rb"\[[0-9, ]*\]")
"""Ray's tensors are plain too if this describes them. No pickle starts with a bracket."""

_PARQUET_END, _IPC_END = b"PAR1", b"ARROW1"
_SCHEMA_KEY, _NAME_KEY = b"ARROW:schema", b"ARROW:extension:name"
_DESCRIPTION_KEY = b"ARROW:extension:metadata"
_THRIFT_VALUE = re.compile(rb"\x18([\x80-\xff]{0,4}[\x00-\x7f])([A-Za-z0-9+/=]+)\x00")
"""What follows a key in Parquet's metadata: a tag, a length, the value, and the pair's end."""

# The numbers of members in the tables of Arrow's FlatBuffers.
_MESSAGE_SCHEMA, _FOOTER_SCHEMA, _SCHEMA_FIELDS = 2, 1, 1
_FIELD_CHILDREN, _FIELD_METADATA, _KEY, _VALUE = 5, 6, 0, 1


def check(path: Path) -> None:
    """Refuse a file with an extension type that is not plain. A file of another format passes."""
    try:
        names = {name for schema in _schemas(path) for name in _extension_names(*schema)}
    except (struct.error, ValueError) as error:
        raise ValueError(
            f"{path} is damaged, or describes its columns in an unusual way ({error}). Pass "
            "allow_pickle=True if you trust it"
        ) from None
    if unknown := names - _PLAIN:
        raise ValueError(
            f"{path} has a column of the type {min(unknown)!r}, and reading that can run "
            "code. Pass allow_pickle=True if you trust it"
        )


def _schemas(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each FlatBuffer that has a schema of the file, and the member of its root that holds it."""
    if footer := _footer(path, _IPC_END):
        yield footer, _FOOTER_SCHEMA
    footer = _footer(path, _PARQUET_END)
    # The key has only one spelling, but Thrift has several for the pair. Writers use just this one.
    for key in re.finditer(_SCHEMA_KEY, footer):
        pair = _THRIFT_VALUE.match(footer, key.end())
        if not pair or len(pair[2]) != sum((n & 127) << 7 * i for i, n in enumerate(pair[1])):
            raise ValueError("its Arrow schema is not where writers put it")
        message = base64.b64decode(pair[2], validate=True)
        yield message.removeprefix(b"\xff" * 4)[4:], _MESSAGE_SCHEMA


def _footer(path: Path, end: bytes) -> bytes:
    """The footer of a file that closes with the footer's length and `end`. Otherwise no bytes."""
    with path.open("rb") as file:
        stop = file.seek(max(0, file.seek(0, 2) - 4 - len(end)))
        length = int.from_bytes(file.read(4), "little")
        if file.read() != end:
            return b""
        start = file.seek(max(0, stop - length))
        return file.read(stop - start)


def _extension_names(data: bytes, schema_member: int) -> Iterator[str]:
    """The extension types of a schema's fields at any depth, except for Ray's plain tensors.

    Tables are known by their places.
    """

    def number(form: str, place: int) -> int:
        return int(struct.unpack_from(form, data, place)[0])

    def member(table: int, index: int) -> int:
        """The place that a table's member points to, or 0 if it is absent."""
        layout, slot = table - number("<i", table), 4 + 2 * index
        offset = number("<H", layout + slot) if slot < number("<H", layout) else 0
        return offset and table + offset + number("<I", table + offset)

    def tables(table: int, index: int) -> list[int]:
        at = member(table, index)
        entries = range(at + 4, at + 4 + 4 * number("<I", at), 4) if at else ()
        return [entry + number("<I", entry) for entry in entries]

    def text(table: int, index: int) -> bytes:
        at = member(table, index)
        return data[at + 4 : at + 4 + number("<I", at)] if at else b""

    waiting, seen = tables(member(number("<I", 0), schema_member), _SCHEMA_FIELDS), set()
    while waiting:
        if (field := waiting.pop()) not in seen:
            seen.add(field)
            waiting += tables(field, _FIELD_CHILDREN)
            pairs = [(text(p, _KEY), text(p, _VALUE)) for p in tables(field, _FIELD_METADATA)]
            descriptions = [value for key, value in pairs if key == _DESCRIPTION_KEY]
            is_shape = descriptions and all(map(_JSON_SHAPE.fullmatch, descriptions))
            names = (value.decode(errors="replace") for key, value in pairs if key == _NAME_KEY)
            yield from (name for name in names if not (is_shape and name in RAY_TENSORS))
