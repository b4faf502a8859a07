import datetime
import json
import threading
import zipfile

import numpy as np
import pytest

from rllib_mabuffers import MultiAgentReplayBuffer, load

from ..batches.helpers import P, distinct, prioritized, steps
from ..helpers import assert_same
from .specimens import SPECIMENS

each_specimen = pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda s: s.name)


@each_specimen
def test_a_loaded_buffer_goes_on_as_one_that_was_never_saved(specimen, tmp_path):
    saved, never_saved = specimen.used(), specimen.used()
    saved.save(tmp_path / "buffer")
    loaded = load(tmp_path / "buffer")
    assert type(loaded) is type(saved)
    assert loaded.get_state() == saved.get_state()
    assert_same(specimen.further(loaded), specimen.further(never_saved))


def test_other_tools_can_read_it(tmp_path):
    buffer = prioritized(3)
    buffer.add(steps([1, 2, 3, 4]))
    buffer.save(tmp_path / "buffer.zip")
    assert zipfile.ZipFile(tmp_path / "buffer.zip").testzip() is None
    with np.load(tmp_path / "buffer.zip") as archive:
        manifest = json.loads(archive["rllib_mabuffers.json"])
        columns = manifest["policies"][0]["table"]["groups"][0]["rows"]["columns"]
        assert archive[columns["obs"]["values"]["$array"][0]].tolist() == [2, 3, 4]


def test_options_can_be_replaced_on_loading(tmp_path):
    buffer = prioritized()
    buffer.add(steps(range(9), weights=np.arange(2, 11)))
    buffer.save(tmp_path / "buffer")
    loaded = load(tmp_path / "buffer", capacity=2, prioritized_replay_alpha=0)
    assert (distinct(loaded), distinct(loaded, column="weights")) == ([7, 8], [1])
    samples = [load(tmp_path / "buffer", seed=seed).sample(20)[P]["obs"] for seed in (1, 1, 2)]
    assert samples[0].tolist() == samples[1].tolist() != samples[2].tolist()


def test_a_subclass_is_saved_as_the_class_that_it_extends(tmp_path):
    class Mine(MultiAgentReplayBuffer):
        pass

    Mine().save(tmp_path / "buffer")
    assert type(load(tmp_path / "buffer")) is MultiAgentReplayBuffer


def test_pickles_need_consent_on_both_sides(tmp_path):
    buffer, path, infos = prioritized(), tmp_path / "buffer", {"day": datetime.date(2026, 1, 1)}
    buffer.add(steps([1], infos=[infos]))
    with pytest.raises(ValueError, match=r"column 'infos' of 'default_policy'.*allow_pickle"):
        buffer.save(path)
    assert not list(tmp_path.iterdir())
    buffer.save(path, allow_pickle=True)
    with pytest.raises(ValueError, match=r"column 'infos'.*allow_pickle"):
        load(path)
    assert load(path, allow_pickle=True).sample(1)[P]["infos"][0] == infos


def test_saving_while_other_threads_add_gives_a_consistent_snapshot(tmp_path):
    buffer, stop = prioritized(500), threading.Event()
    buffer.add(steps(np.zeros((5, 200)), rewards=np.zeros(5)))

    def add():
        value = 2
        while not stop.is_set():
            buffer.add(steps(np.full((5, 200), value), rewards=np.full(5, value)), weight=value)
            value += 1

    threads = [threading.Thread(target=add) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            buffer.save(tmp_path / "buffer")
            loaded = load(tmp_path / "buffer")
            batch = loaded.sample(300)[P]
            assert len(loaded) == min(500, loaded.num_added)
            assert (batch["obs"] == batch["rewards"][:, None]).all()
            held = loaded.priorities()[batch["batch_indexes"] - loaded.num_added]
            assert (held == np.maximum(batch["rewards"], 1)).all()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
