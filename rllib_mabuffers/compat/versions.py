"""Which release of Ray is installed, and whether the tests have been run on one as new."""

import warnings

import ray

NEWEST_TESTED = (2, 61)


def release(version: str) -> tuple[int, int]:
    """The major and minor number of a version such as "2.49.2" or "3.0.0.dev0"."""
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


RAY = release(ray.__version__)


def warn_if_untested(version: str) -> None:
    """Warn if Ray's `version` is of a later minor release than any that was tested."""
    if release(version) > NEWEST_TESTED:
        tested = ".".join(map(str, NEWEST_TESTED))
        warnings.warn(
            f"rllib_mabuffers has been tested up to Ray {tested}, and this is Ray {version}. If "
            f"something fails, install 'ray[rllib]=={tested}.*'.",
            stacklevel=2,
        )
