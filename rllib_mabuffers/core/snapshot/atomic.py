"""Replaces a file so that a crash at any moment leaves the old one or the new one."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, durably, if the block ends without an error.

    The temporary file has a fixed name, so the next writer reuses one that a killed writer left.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.saving")
    with _exclusive(draft) as file:
        try:
            file.truncate(0)
            with contextlib.suppress(OSError):  # There is no target yet, or the mount has no modes.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            _sync(file.fileno())
            if sys.platform == "win32":  # An open file cannot be renamed there.
                file.close()
            os.replace(draft, target)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise
    with contextlib.suppress(OSError):  # The file is in place. Many mounts cannot sync a directory.
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:  # A mount may not offer it. Any other failure means lost data.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _exclusive(draft: Path) -> BinaryIO:
    """Open `draft` once no other writer has it."""
    while True:
        file = open(os.open(draft, os.O_RDWR | os.O_CREAT, 0o666), "r+b")  # noqa: SIM115
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
        # The writer that we waited for may have renamed or removed the file that we hold.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), draft.stat()):
                return file
        file.close()
