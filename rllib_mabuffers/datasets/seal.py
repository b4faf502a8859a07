"""A checksum of a whole export, in its Parquet metadata.

Parquet's page checksums leave out the pages' headers and the footer, where one flipped bit can
rename a column or change its type. The seal says where it stands and how long the file is. So it
is passed over in a file that another program has written with a copy of the metadata.
"""

import re
from pathlib import Path
from typing import BinaryIO

from zlib_ng import zlib_ng

_MARK, _DIGITS = b"sealed:", 16
_UNFILLED = _MARK + b"0" * 3 * _DIGITS
BLANK = {b"rllib_mabuffers.seal": _UNFILLED}
"""The metadata that `fill_in` turns into the seal."""
_SEAL = re.compile(_MARK + rb"([0-9a-f]{16})([0-9a-f]{16})([0-9a-f]{16})")


def fill_in(file: BinaryIO) -> None:
    """Seal a finished file that has the `BLANK` metadata."""
    start, footer = _footer(file)
    place, size = start + footer.rindex(_UNFILLED) + len(_MARK), file.tell()
    checksum = _checksum(file, place)
    file.seek(place)
    file.write(b"%016x%016x%016x" % (place, size, checksum))


def check(path: Path) -> None:
    with path.open("rb") as file:
        (start, footer), size = _footer(file), file.tell()
        for found in _SEAL.finditer(footer):
            place, sealed_size, checksum = (int(digits, 16) for digits in found.group(1, 2, 3))
            is_own = (place, sealed_size) == (start + found.start(1), size)
            if is_own and checksum != _checksum(file, place):
                raise ValueError(f"{path.name} is damaged: its checksum does not match")


def _footer(file: BinaryIO) -> tuple[int, bytes]:
    """Where the footer starts, and all from there on."""
    stop = file.seek(max(0, file.seek(0, 2) - 8))
    start = file.seek(max(0, stop - int.from_bytes(file.read(4), "little")))
    return start, file.read()


def _checksum(file: BinaryIO, place: int) -> int:
    """The CRC-32 of all but the seal's digits, which start at `place`."""
    checksum = file.seek(0)
    while piece := file.read(min(1 << 20, place - file.tell())):
        checksum = zlib_ng.crc32(piece, checksum)
    file.seek(place + 3 * _DIGITS)
    return int(zlib_ng.crc32(file.read(), checksum))
