"""Memory, disk and time stay in proportion to the job, and what is past a limit is refused."""

import contextlib
import errno
import os
import resource
import shutil
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_mabuffers import GameReplay, MultiAgentMixInReplayBuffer, PathReplayBuffer, load

from ..batches.helpers import P, multi, prioritized, steps
from ..episodes import helpers as episodes
from ..helpers import assert_same
from ..storage.test_frames import stacks
from .test_interrupts import add_game, add_sample


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def capped(megabytes=300):
    """Little more address space than is in use. Past a minute of CPU time, the process ends."""
    own = psutil.Process()
    with (
        limited(resource.RLIMIT_AS, own.memory_info().vms + megabytes * 2**20),
        limited(resource.RLIMIT_CPU, int(sum(own.cpu_times()[:2])) + 60),
    ):
        yield


def peak_of(call):
    """The most bytes that Python and NumPy held during `call`, beyond what it keeps."""
    tracemalloc.start()
    result = call()  # noqa: F841
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak - kept


def test_an_add_that_runs_out_of_memory_changes_nothing():
    for size in (10, 5e7):  # The first compiles the kernels.
        buffer = prioritized(size, storage_unit="fragments")
        buffer.add(steps([1]))
        with capped(50) if size > 10 else contextlib.nullcontext():
            buffer.add(steps([2, 3]))  # This needs nothing in proportion to the capacity.
    before = buffer.get_state()
    with capped(50), pytest.raises(ValueError, match="cannot allocate"):
        buffer.add(multi(**{P: steps([4]), "new": steps([5])}))
    assert buffer.get_state() == before


def test_a_long_horizon_stops_at_the_episodes_end_and_a_long_sequence_costs_only_its_steps():
    buffer = episodes.prioritized()
    buffer.add(episodes.chunk(0, 10))
    buffer.sample(1, n_step=2), buffer.sample(1, batch_length_T=2)
    with capped():
        assert episodes.table(buffer, "obs", "n_step", n_step=10**15)[:2] == [(0, 10), (1, 9)]
        assert 2000 <= sum(map(len, buffer.sample(2000, batch_length_T=10**6))) < 2010


@pytest.mark.parametrize(
    "request_",
    [
        {"n_step": 2**63},
        {"num_items": 10**12},
        {"num_items": 10**8},
        {"batch_length_T": 10**9},
        {"lookback": 10**9},
    ],
    ids=str,
)
def test_an_oversized_request_for_episodes_is_refused_by_name(request_):
    buffer = episodes.prioritized()
    buffer.add(episodes.chunk(0, 10))
    for sample in (buffer.sample, buffer.sample_batch):
        with capped(), pytest.raises(ValueError, match=next(iter(request_))):
            sample(**request_)


@pytest.mark.parametrize("size", [10**8, 10**12])
def test_an_oversized_sample_of_any_other_buffer_is_refused_by_name(size):
    batches, games, paths = prioritized(), GameReplay(1, 1, 1, 1), PathReplayBuffer(1)
    batches.add(steps([1])), add_game(games, 1), add_sample(paths, 1)
    for sample in (batches.sample, games.sample, paths.random_batch):
        with capped(), pytest.raises(ValueError, match=r"num_items|batch_size"):
            sample(size)


def nested(wrap, depth):
    value = np.ones(1)
    for _ in range(depth):
        value = wrap(value)
    return value


def test_values_may_be_nested_up_to_the_stated_depths(tmp_path):
    buffer, infos = prioritized(), {"deep": nested(lambda v: (v,), 100)}
    buffer.add(SampleBatch({"t": [0], "infos": [infos], "obs": nested(lambda v: {"k": v}, 32)}))
    buffer.save(tmp_path / "buffer")
    assert_same(load(tmp_path / "buffer").sample(1)[P]["infos"][0], infos)
    for column in (
        {"infos": [{"deep": nested(lambda v: (v,), 101)}]},
        {"infos": [{"deep": nested(lambda v: [v], 5000)}]},
        {"obs": nested(lambda v: {"k": v}, 33)},
    ):
        with pytest.raises(ValueError, match=rf"'{next(iter(column))}'.* nested"):
            prioritized().add(SampleBatch({"t": [0], **column}))


def test_a_priority_past_the_range_is_reported():
    buffer = prioritized()
    buffer.add(steps([1, 2]))
    buffer.update_priorities({P: ([0], [1e139])})
    with pytest.warns(UserWarning, match="past the limit"):
        buffer.update_priorities({P: ([0], [1e200])})
    assert buffer.priorities().tolist() == [1e200, 1]


def test_large_infos_and_many_fresh_rows_are_saved_and_loaded_a_little_at_a_time(tmp_path):
    large, fresh = prioritized(200), MultiAgentMixInReplayBuffer(500_000)
    large.add(steps(range(200), infos=[{"blob": bytes([n]) * 200_000} for n in range(200)]))
    fresh.add(SampleBatch({"obs": np.zeros(500_000, np.uint8)}))
    for buffer in (large, fresh):
        buffer.save(tmp_path / "buffer")
        assert load(tmp_path / "buffer").get_state() == buffer.get_state()
        assert peak_of(lambda: buffer.save(tmp_path / "buffer")) < 8e6  # noqa: B023
        assert peak_of(lambda: load(tmp_path / "buffer")) < 8e6


def test_a_smaller_capacity_loads_only_the_frames_that_it_keeps(tmp_path):
    buffer, obs = prioritized(3000, frame_stack=4), stacks(3000)
    buffer.add(SampleBatch({"obs": obs, "t": np.arange(3000)}))
    buffer.save(tmp_path / "buffer")
    loaded = load(tmp_path / "buffer", capacity=100)
    assert loaded.get_state()["frames"][0]["shape"][0] == 103
    loaded.add(SampleBatch({"obs": obs[:50], "t": np.arange(50)}))
    batch = loaded.sample(500)[P]
    assert_same(batch["obs"], obs[batch["t"]])


def test_refused_adds_take_no_disk(tmp_path):
    buffer, many = prioritized(100_000, frame_stack=4, storage_dir=tmp_path), stacks(9000)
    buffer.add(SampleBatch({"obs": stacks(10), "t": np.arange(10)}))
    files = set(tmp_path.iterdir())
    for _ in range(20):
        with pytest.raises(ValueError, match="'t'"):
            buffer.add(SampleBatch({"obs": many, "t": np.zeros((9000, 2))}))
    assert set(tmp_path.iterdir()) == files


def test_episodes_that_never_finish_are_bounded_and_counted():
    buffer = prioritized(1000, storage_unit="episodes")
    with pytest.warns(UserWarning, match="More than 1,024 episodes are under way"):
        [buffer.add(steps(np.zeros((2, 500)), episode)) for episode in range(1500)]
    stats = buffer.stats()[f"policy_{P}"]
    assert stats["dropped_episodes"] == 1500 - 1024
    assert stats["est_size_bytes"] == pytest.approx(1024 * 2 * 2000, rel=0.02)
    buffer.add(steps(np.zeros((1, 500)), 1499, t=2, end=True))
    assert buffer.sample(1).count == 3


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_ring_that_outgrows_its_estimate_is_not_held_twice(on_disk, tmp_path, monkeypatch):
    """Teams grow from 3 agents to 5, before and after the buffer is full."""
    width, data = 8000, 5 * 1000 * 8000 * 4

    def usage(_):  # A disk with a quarter more room than the data needs.
        used = sum(file.stat().st_size for file in tmp_path.iterdir())
        return shutil._ntuple_diskusage(1.25 * data, used, 1.25 * data - used)

    def play(buffer, episode, agents):
        ids = np.arange(10 * agents) + 1000 * episode
        columns = {"eps_id": ids // 1000, "t": ids % 10, "agent_index": ids % 1000 // 10}
        obs = np.ones(width, np.float32) * ids[:, None].astype(np.float32)
        buffer.add(MultiAgentBatch({P: SampleBatch({"obs": obs, "id": ids, **columns})}, 10))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    warm, buffer = (
        prioritized(size, replay_mode="lockstep", storage_dir=tmp_path if on_disk else None)
        for size in (20, 1000)
    )
    for episode in range(9):
        play(warm, episode, 3 + episode)
    del warm
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = psutil.Process().memory_info().rss
    for episode in range(300):
        play(buffer, episode, min(5, 3 + episode // 70))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    assert peak - before < 1.25 * data
    batch = buffer.sample(300)[P]
    assert (batch["obs"] == batch["id"][:, None]).all()


def test_running_out_of_open_files_names_the_limit(tmp_path):
    buffer = prioritized(10, storage_dir=tmp_path)
    batch = MultiAgentBatch({policy: steps(np.ones((1, 20))) for policy in range(400)}, 1)
    prioritized(10).add(batch)
    few = max(map(int, os.listdir("/proc/self/fd"))) + 20
    with limited(resource.RLIMIT_NOFILE, few), pytest.raises(ValueError, match="ulimit -n"):
        buffer.add(MultiAgentBatch(dict.fromkeys(range(few), batch[0]), 1))
    buffer.add(batch)
    assert len(buffer) == 400


def test_a_mount_without_modes_or_directory_sync_can_be_saved_to(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    def fsync(descriptor, real=os.fsync):
        (refuse if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real)(descriptor)

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "fsync", fsync)
    buffer = prioritized()
    for count in (1, 2):
        buffer.add(steps([count]))
        buffer.save(tmp_path / "buffer")
        assert len(load(tmp_path / "buffer")) == count


def test_a_lockstep_add_of_very_many_episodes_stays_within_the_cap():
    """Policy a plays in every other episode, so b's order of arrival is merged into a's."""
    ids = np.arange(200_000)
    a, b = (SampleBatch({"eps_id": own, "t": own * 0}) for own in (ids[1::2], ids))
    buffer = prioritized(10**6, replay_mode="lockstep")
    buffer.add(multi(a=a[:2], b=b[:4]))
    with capped(1000):
        buffer.add(multi(a=a, b=b))
    batch = buffer.sample(99)["b"]
    assert (batch["eps_id"] == batch["batch_indexes"] - 4).all()
