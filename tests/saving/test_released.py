"""What released versions wrote still opens, and goes on as it would have then."""

import json
import pickle
import shutil

import pytest
from ray.rllib.algorithms.algorithm import Algorithm

import rllib_mabuffers
from rllib_mabuffers.compat.versions import RAY
from rllib_mabuffers.core.snapshot import FORMAT_VERSION

from .checkpoints import CONFIGS, summary
from .specimens import FIXTURES, SPECIMENS, WITH_FIXTURES, as_plain


def each_fixture(*patterns):
    paths = sorted(path for pattern in patterns for path in FIXTURES.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=lambda p: str(p.relative_to(FIXTURES)))


def expected(path):
    return json.loads(path.with_suffix(".json").read_text())


def assert_opens(path):
    (specimen,) = (each for each in WITH_FIXTURES if each.name == path.stem)
    if path.suffix == ".zip":
        buffer = rllib_mabuffers.load(path)
    elif path.suffix == ".pickle":
        buffer = pickle.loads(path.read_bytes())
    else:
        buffer = specimen.new()
        buffer.set_state(pickle.loads(path.read_bytes()))
    assert as_plain(specimen.further(buffer)) == expected(path)


@each_fixture(*(f"v*/{specimen.name}.[zsp]*" for specimen in SPECIMENS))
def test_snapshots_states_and_pickles_open(path):
    """Those of a `ShardedReplay` are opened among the shards' tests, which share their actors."""
    assert_opens(path)


@each_fixture("v*/checkpoints/*.zip")
@pytest.mark.skipif(RAY < (2, 61), reason="older RLlib cannot read what Ray 2.61 pickled")
@pytest.mark.usefixtures("ray_running")
def test_checkpoints_open_and_train_on(path, tmp_path):
    shutil.unpack_archive(path, tmp_path)
    algorithm = Algorithm.from_checkpoint(str(tmp_path))
    try:
        before = summary(algorithm)
        assert before == expected(path)
        algorithm.train()
        after = summary(algorithm)
    finally:
        algorithm.stop()
    for policy, weights in before["weights"].items():
        assert after["weights"][policy] != weights
        if policy != "mixer":
            assert after["buffer"][f"policy_{policy}"][0] > before["buffer"][f"policy_{policy}"][0]


def test_every_class_has_fixtures_of_the_current_format():
    classes = {
        getattr(rllib_mabuffers, name).__name__
        for name in rllib_mabuffers.__all__
        if hasattr(getattr(rllib_mabuffers, name), "__backend__")
    }
    assert len(classes) == 10
    assert classes <= {specimen.kind for specimen in WITH_FIXTURES}
    directory = FIXTURES / f"v{FORMAT_VERSION}"
    for pattern in ("*.zip", "*.state"):
        assert {path.stem for path in directory.glob(pattern)} >= {s.name for s in WITH_FIXTURES}
    assert {path.stem for path in directory.glob("checkpoints/*.zip")} == CONFIGS.keys()
