import subprocess
import sys

import pytest

from rllib_mabuffers.compat.versions import NEWEST_TESTED, RAY, warn_if_untested

PROGRAM = """
import warnings, ray
ray.__version__ = "2.100.0"
warnings.simplefilter("always", UserWarning)
import rllib_mabuffers.compat.replay_options, rllib_mabuffers.compat.modules
"""


def test_a_newer_ray_gives_one_warning():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)
    assert done.stderr.decode().count("tested up to Ray 2.61, and this is Ray 2.100.0") == 1


@pytest.mark.parametrize("version", ["2.49.2", "2.61.0", "2.61.9"])
def test_other_releases_give_none(version, recwarn):
    warn_if_untested(version)
    assert not recwarn


def test_the_ray_under_test_counts_as_tested():
    assert RAY <= NEWEST_TESTED
