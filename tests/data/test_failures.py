"""An import is whole or absent, and damage is never read as data."""

import inspect
import itertools
import signal
import sys
import threading
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet as pq

from rllib_mabuffers import PrioritizedEpisodeReplayBuffer, StepReplay
from rllib_mabuffers.core import Trajectories
from rllib_mabuffers.datasets import dataset, transaction

from .forms import as_npz
from .helpers import flat, rows_of, sample_of, transitions

DATA = flat([9, 2, 30, 7], terminated=[1])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 500)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A background job starts with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(params=["saved", "rehearsed"])
def full(request, new, monkeypatch):
    """A full buffer, so that any step added evicts one. It counts as small, or as large."""
    if request.param == "rehearsed":
        monkeypatch.setattr(transaction, "SMALL_BYTES", 0)
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 8 << 20)
    (buffer := new(3000)).add_dataset(flat([100] * 30))
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 500)
    sample_of(buffer, 4)
    return buffer


def test_late_faults_change_nothing(full, tmp_path):
    with h5py.File(path := tmp_path / "damaged.h5", "w") as file:
        for name, values in DATA.items():
            file.create_dataset(
                name, data=values, chunks=(4, *values.shape[1:]), compression="gzip"
            )
        place = file["observations"].id.get_chunk_info(11).byte_offset
    with path.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 8)

    def failing():
        yield from (flat([9]) for _ in range(9))
        raise KeyError("the user's own")

    wide = {
        name: np.tile(values, 2) if values.ndim > 1 else values for name, values in DATA.items()
    }
    modules = [DATA | {"module_id": "other"}, wide | {"module_id": "default_policy"}]
    before = full.get_state()
    for source, error, message in [
        (path, ValueError, "damaged"),
        (DATA | {"priority": np.r_[np.ones(47), np.nan]}, ValueError, "'priority'"),
        (modules, ValueError, r"rows of shape \[4\], expected \[2\]"),
        ([DATA, DATA | {"actions": DATA["actions"].astype(str)}], ValueError, "'actions'.*dtype"),
        ([DATA, DATA | {"more": np.zeros(48)}], UserWarning, "not every batch"),
        (failing(), KeyError, "the user's own"),
    ]:
        with pytest.raises(error, match=message):
            full.add_dataset(source)
        assert full.get_state() == before
    full.add_dataset(DATA)
    assert transitions(full)[-48:] == rows_of(DATA)


def at_call(number, event):
    """Have `event` happen at the package's function call with this number. Returns the counter."""
    calls = itertools.count()

    def trace(frame, *_):
        # Python drops what a generator raises while it is being collected.
        is_counted = not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_counted and "rllib_mabuffers" in frame.f_code.co_filename and next(calls) == number:
            sys.settrace(None)
            event()

    sys.settrace(trace)
    return calls


def calls_in(run):
    calls = at_call(-1, None)
    try:
        run()
    finally:
        sys.settrace(None)
    return next(calls)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def out_of_memory():
    raise MemoryError


@pytest.mark.parametrize(
    ("event", "error"), [(ctrl_c, KeyboardInterrupt), (out_of_memory, MemoryError)]
)
def test_an_error_or_ctrl_c_at_any_point_changes_nothing(event, error, new, tmp_path):
    buffer, twin = new(50, storage_dir=tmp_path), new(50, storage_dir=tmp_path)
    for own in (buffer, twin):
        own.add_dataset(flat([20, 25]))
        sample_of(own, 4)
    before, trial = buffer.get_state(), new(50)
    for _ in range(2):  # The first time, kernels are loaded too.
        trial.set_state(before)
        total = calls_in(lambda: trial.add_dataset(iter([DATA])))
    for number in np.linspace(0, 0.97 * total, 25).astype(int):
        with pytest.raises(error):  # noqa: PT012
            at_call(number, event)
            buffer.add_dataset(iter([DATA]))
        assert buffer.get_state() == before, number
    assert (sample_of(buffer, 9)["obs"] == sample_of(twin, 9)["obs"]).all()
    if not isinstance(buffer, StepReplay):
        assert repr(buffer.get_metrics()) == repr(twin.get_metrics())
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".column"]


def while_storing(monkeypatch, number, event):
    append, adds = Trajectories.append, itertools.count()

    def traced(*args):
        append(*args)
        if next(adds) == number:
            event()

    monkeypatch.setattr(Trajectories, "append", traced)


def test_a_handler_sees_the_buffer_as_it_was_and_the_import_goes_on(monkeypatch):
    replay, seen = StepReplay(99), []
    replay.add_dataset(flat([3]))
    earlier = signal.signal(signal.SIGUSR1, lambda *_: seen.append(len(replay)))
    try:
        for number in (1, 3):
            while_storing(monkeypatch, number, lambda: signal.raise_signal(signal.SIGUSR1))
        replay.add_dataset(iter([DATA]))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert seen == [3, 51]
    assert transitions(replay) == rows_of(flat([3])) + rows_of(DATA)


@pytest.mark.parametrize(("held", "is_undone"), [(3000, False), (3, True)])
def test_ctrl_c_waits_only_for_a_buffer_that_is_larger_than_the_data(held, is_undone, monkeypatch):
    (replay := StepReplay(9999)).add_dataset(flat([held]))
    monkeypatch.setattr(transaction, "SMALL_BYTES", 0)
    while_storing(monkeypatch, 1, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        replay.add_dataset(DATA)
    assert transitions(replay)[held:] == ([] if is_undone else rows_of(DATA))


def test_other_threads_see_no_part_of_an_import(monkeypatch):
    replay, seen = StepReplay(99), []
    thread = threading.Thread(target=lambda: seen.append(len(replay)))
    while_storing(monkeypatch, 1, lambda: (thread.start(), thread.join(0.05)))
    replay.add_dataset(DATA)
    thread.join()
    assert seen == [48]


def test_no_export_with_a_flipped_bit_imports_a_wrong_value(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 8 << 20)
    (buffer := PrioritizedEpisodeReplayBuffer(99)).add_dataset(DATA)
    buffer.export(path := tmp_path / "export")
    content, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    seal = content.index(b"sealed:")
    places = [*rng.integers(len(content), size=200), *range(seal, seal + 55, 9), -5, -1]
    for place in places:
        damaged = bytearray(content)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        again = PrioritizedEpisodeReplayBuffer(99)
        try:
            again.add_dataset(path)
        except ValueError:
            refused += 1
        else:
            assert again.get_state()["episodes"] == buffer.get_state()["episodes"]
    assert refused > 195


def test_page_checksums_are_verified_and_a_rewritten_export_is_not_taken_for_damaged(tmp_path):
    (replay := StepReplay(99)).add_dataset(DATA)
    replay.export(path := tmp_path / "export")
    pq.write_table(
        pq.ParquetFile(path).read()[:11], copy := tmp_path / "copy", write_page_checksum=True
    )
    (again := StepReplay(99)).add_dataset(copy)
    assert transitions(again) == rows_of(DATA)[:11]
    for file in (path, copy):
        column, content = (
            pq.read_metadata(file).row_group(0).column(0),
            bytearray(file.read_bytes()),
        )
        content[4 + column.total_compressed_size - 1] ^= 1
        file.write_bytes(content.replace(b"sealed:", b"absent:"))
        with pytest.raises(ValueError, match=r"damaged.*checksum"):
            again.add_dataset(file)


def test_a_damaged_npz_file_is_refused(tmp_path):
    content = bytearray(as_npz(DATA, tmp_path / "rows").read_bytes())
    content[content.index(DATA["rewards"].tobytes()) + 99] ^= 1
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        StepReplay(99).add_dataset(tmp_path / "rows")


@pytest.mark.parametrize(
    "edit", [lambda frame: frame, lambda frame: frame[::-1]], ids=["kept", "reversed"]
)
def test_one_long_episode_of_images_that_pandas_has_saved_is_streamed(edit, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "BLOCK_BYTES", 1 << 19)
    frames = np.arange(1001, dtype=np.uint8)[:, None, None].repeat(48, 1).repeat(48, 2)
    replay, again = StepReplay(1000), StepReplay(1000)
    replay.add_dataset([{"obs": frames, "actions": np.zeros(1000), "rewards": np.zeros(1000)}])
    replay.export(tmp_path / "export")
    edit(pd.read_parquet(tmp_path / "export")).to_parquet(tmp_path / "saved")
    peak, append = [], Trajectories.append
    monkeypatch.setattr(
        Trajectories, "append", lambda *a: (peak.append(pa.total_allocated_bytes()), append(*a))
    )
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    again.add_dataset(tmp_path / "saved")
    traced = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(traced, max(peak) - before) < frames.nbytes
    assert (next(again.iter_episodes())["new_obs"] == frames[1:]).all()
