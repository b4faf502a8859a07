"""The snapshot file: an uncompressed ZIP of a JSON manifest and `.npy` arrays.

docs/reference/snapshot-format.md describes the layout. Only this module reads or writes it.
"""

import contextlib
import io
import json
import math
import os
import pathlib
import re
import struct
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm
from zlib_ng.zlib_ng import crc32

from ..common import ring
from ..common.dumps import Dump, Stream, raw_bytes
from ..common.nests import Array
from ..common.refusals import check_link, reading
from . import atomic, manifest

FORMAT_VERSION = 3
"""The version of states and snapshots. Raise it if older releases would misread a change."""

IN_CHECKPOINT = "replay_buffer.zip"
"""The name of the snapshot in an algorithm's checkpoint."""

Path = str | os.PathLike[str]

_MANIFEST = "rllib_mabuffers.json"
"""The first member's name and the archive's comment, so that both ends of the file show it."""
_MARK = _MANIFEST.encode()
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD_SIZE = 22
_REPACKED = (
    "the snapshot was repacked, as by unzipping and zipping it; use the file as it was saved"
)


class Damaged(ValueError):
    """The file is a snapshot, but not as it was written."""

    def __init__(self, detail: object) -> None:
        super().__init__(f"the snapshot is damaged or corrupt ({detail})")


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


def copy_in(path: Path, chunks: Iterable[bytes]) -> None:
    """Atomically replace the file at `path` with a snapshot that arrives in `chunks`."""
    with atomic.replacing(path) as file:
        file.writelines(chunks)


def save(path: Path, dump: Dump, allow_pickle: bool) -> None:
    """Atomically replace the file at `path` with a snapshot of `dump`."""
    with atomic.replacing(path) as file:
        write(file, dump, allow_pickle)


def write(file: BinaryIO, dump: Dump, allow_pickle: bool) -> None:
    """Write `dump` to a new file, chunk by chunk."""
    streams: dict[str, Stream] = {}

    def name_array(stream: Stream, hint: str) -> str:
        name = f"{len(streams):04}-{re.sub(r'[^A-Za-z0-9_]', '', hint)[:40]}.npy"
        streams[name] = stream
        return name

    described = json.dumps(manifest.to_json(dump, name_array, allow_pickle))
    total = sum(stream.nbytes for stream in streams.values())
    with zipfile.ZipFile(file, "w") as archive, _progress("saving", total) as bar:
        archive.comment = _MARK
        archive.writestr(zipfile.ZipInfo(_MANIFEST), described)
        for name, stream in streams.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                header = {"descr": stream.dtype.str, "fortran_order": False, "shape": stream.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for chunk in stream.chunks():
                    bar.update(member.write(raw_bytes(chunk)))


@contextlib.contextmanager
def opened(path: Path, allow_pickle: bool | None) -> Iterator[Dump]:
    """The dump in a snapshot. Each stream checks its checksum before its last chunk.

    With `allow_pickle=None` pickles are neither refused nor loaded: the dump is for looking at.
    """
    with open(_file_at(path), "rb") as file, reading(os.fspath(path)):
        reader = _Reader(file, bool(allow_pickle))
        described = json.loads(reader.content(_MANIFEST))
        check_version(described)
        dump = manifest.from_json(described, reader.stream, allow_pickle)
        reader.check_all_named()
        with _progress("loading", reader.size) as reader.bar:
            try:
                yield dump
            except Damaged:
                raise
            except Exception:
                reader.verify_unfinished()  # Damage may show before the checksum is reached.
                raise


def _parse_npy_header(header: bytes) -> Any:
    """(shape, Fortran order, dtype) from an `.npy` header, or None if it is damaged."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return np.lib.format.read_array_header_1_0(io.BytesIO(header[8:]))
    return None


def _file_at(path: Path) -> str:
    """`path`, or if that is an algorithm's checkpoint, the snapshot in it."""
    found = os.path.expanduser(path)
    if not os.path.isdir(found):
        return found
    if not os.path.isfile(inside := os.path.join(found, IN_CHECKPOINT)):
        raise ValueError(
            f"{os.fspath(path)} is a directory without a {IN_CHECKPOINT}. A checkpoint has one if "
            "it was made on the default API stack with store_buffer_in_checkpoints=True"
        )
    check_link(pathlib.Path(inside), pathlib.Path(found))
    return inside


def _progress(verb: str, total: int) -> Any:
    return tqdm(desc=verb, total=total, unit="B", unit_scale=True, delay=1, disable=None)


class _Reader:
    """Reads a snapshot's members and verifies their checksums.

    `zipfile` only locates the members. They are read directly from the file, which saves a copy.
    """

    def __init__(self, file: io.BufferedReader, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._named = {_MANIFEST}
        self.size = os.fstat(file.fileno()).st_size
        self.bar: Any = None
        self._file = file
        self._unfinished: set[str] = set()
        self._check_ends()
        try:
            self._members = {info.filename: info for info in zipfile.ZipFile(file).infolist()}
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            raise Damaged(error) from None
        first = self._members.get(_MANIFEST)
        if first and first.compress_type and first.compress_size < first.file_size:
            raise ValueError(_REPACKED)

    def _check_ends(self) -> None:
        head = self._read(0, _LOCAL_HEADER.size + len(_MARK))
        tail = self._read(max(0, self.size - _END_RECORD_SIZE - len(_MARK)), self.size)
        if tail.endswith(_MARK) and self.size > len(head):
            return
        if self._is_repacked():
            raise ValueError(_REPACKED)
        name = head[_LOCAL_HEADER.size :]
        if not (b"PK\3\4".startswith(head[:4]) and _MARK.startswith(name)):
            raise ValueError("it is not a snapshot of rllib_mabuffers, but a foreign file")
        if not tail.startswith(b"PK\5\6"):
            raise ValueError(f"the snapshot is truncated: it breaks off after {self.size} bytes")

    def _is_repacked(self) -> bool:
        """Whether this is a whole archive that has the manifest, but has lost its comment."""
        with contextlib.suppress(zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
            names = {name.rpartition("/")[2] for name in zipfile.ZipFile(self._file).namelist()}
            end = self._read(max(0, self.size - _END_RECORD_SIZE), _END_RECORD_SIZE)
            return _MANIFEST in names and end.startswith(b"PK\5\6") and end.endswith(b"\0\0")
        return False

    def check_all_named(self) -> None:
        """Refuse an archive with a member that the manifest does not mention."""
        if unnamed := self._members.keys() - self._named:
            raise Damaged(f"the manifest does not mention {min(unnamed)}")

    def _read(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(min(count, self.size - start))

    def _extent(self, name: str) -> tuple[int, int]:
        """Where a member's content starts, and its size. It lies within the file."""
        info = self._members.get(name)
        if info is None or not 0 <= info.header_offset <= self.size - _LOCAL_HEADER.size:
            raise Damaged(f"{name} is missing")
        magic, *lengths = _LOCAL_HEADER.unpack(self._read(info.header_offset, _LOCAL_HEADER.size))
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if magic != b"PK\3\4" or start + info.file_size > self.size:
            raise Damaged(f"{name} does not fit in the file")
        return start, info.file_size

    def _check(self, name: str, checksum: int) -> None:
        if checksum != self._members[name].CRC:
            raise Damaged(f"{name} fails its checksum")

    def content(self, name: str) -> bytes:
        content = self._read(*self._extent(name))
        self._check(name, crc32(content))
        return content

    def stream(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Stream:
        start, size = self._extent(name)
        header = self._read(start, 10 + int.from_bytes(self._read(start + 8, 2), "little"))
        if dtype.kind in "OVT" or not shape or any(type(n) is not int or n < 0 for n in shape):
            raise Damaged(f"{name} has no usable dtype and shape")
        width = math.prod(shape[1:]) * dtype.itemsize
        if len(header) + shape[0] * width != size:
            raise Damaged(f"{name} does not have the size that its header states")

        if name in self._named or _parse_npy_header(header) != (shape, False, dtype):
            raise Damaged(f"{name} is not what the manifest says")
        self._named.add(name)

        def read(targets: Iterable[Array]) -> Iterator[Array]:
            self._unfinished.add(name)
            checksum, offset = crc32(header), start + len(header)
            for target in targets:
                self._file.seek(offset)
                self.bar.update(self._file.readinto(raw_bytes(target)))
                checksum, offset = crc32(raw_bytes(target), checksum), offset + target.nbytes
                if offset == start + size:
                    self._check(name, checksum)
                yield target
            self._unfinished.discard(name)

        def chunks() -> Iterator[Array]:
            counts = [
                segment.stop - segment.start for segment in ring.chunks([slice(0, shape[0])], width)
            ]
            scratch = np.empty((max(counts, default=0), *shape[1:]), dtype)
            return read(scratch[:count] for count in counts)

        def fill(arrays: list[Array]) -> None:
            if any(array.shape[1:] != shape[1:] for array in arrays):
                raise Damaged(f"{name} has rows of another shape than expected")
            for _ in read(
                a[segment] for a in arrays for segment in ring.chunks([slice(0, len(a))], width)
            ):
                pass

        return Stream(dtype, shape, chunks, fill, self._allow_pickle)

    def verify_unfinished(self) -> None:
        """Verify the checksums of the members whose reading stopped partway."""
        for name in self._unfinished:
            start, size = self._extent(name)
            checksum = 0
            for segment in ring.chunks([slice(start, start + size)], 1):
                checksum = crc32(self._read(segment.start, segment.stop - segment.start), checksum)
            self._check(name, checksum)
