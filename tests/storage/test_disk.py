import shutil

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_mabuffers import MultiAgentPrioritizedEpisodeReplayBuffer, MultiAgentReplayBuffer

from ..batches.helpers import P, multi, steps
from ..episodes.helpers import chunk
from ..helpers import assert_same, file_size_limit
from .test_frames import stacks


@pytest.mark.parametrize("frame_stack", [None, 4])
def test_buffers_share_a_directory_and_take_their_files_with_them(tmp_path, frame_stack):
    directory, obs = tmp_path / "made" / "here", stacks(40)
    options = {"capacity": 30, "seed": 0, "frame_stack": frame_stack}
    first, plain = (MultiAgentReplayBuffer(**options, storage_dir=d) for d in (directory, None))
    second = MultiAgentPrioritizedEpisodeReplayBuffer(**options, storage_dir=str(directory))
    for buffer in (first, plain):
        buffer.add(SampleBatch({"obs": obs, "rewards": np.arange(40)}))
    assert len(list(directory.iterdir())) == 1
    second.add(chunk(0, 1, observations=list(obs[:2])))
    assert_same(first.sample(50), plain.sample(50))
    own = set(directory.iterdir())
    del first
    assert len(own - set(directory.iterdir())) == 1
    assert_same(second.sample_batch(1)[P]["new_obs"], obs[1:2])
    del second
    assert not list(directory.iterdir())


def test_files_of_a_killed_process_are_cleared_and_no_others(tmp_path):
    for name in ("rllib-mabuffers-orphan.column", "notes.column"):
        (tmp_path / name).touch()
    MultiAgentReplayBuffer(storage_dir=tmp_path).add(SampleBatch({"obs": stacks(1)}))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.column"]


def test_disk_space_is_checked_up_front(tmp_path):
    buffer = MultiAgentReplayBuffer(1e13, storage_dir=tmp_path)
    with pytest.raises(ValueError, match=r"needs at least .* GB free in storage_dir"):
        buffer.add(SampleBatch({"obs": stacks(1)}))


def test_a_capacity_that_will_not_fit_at_this_many_agents_is_foreseen(tmp_path):
    capacity = shutil.disk_usage(tmp_path).free // (3 * 2**20)
    buffer = MultiAgentReplayBuffer(capacity, replay_mode="lockstep", storage_dir=tmp_path)
    batch = steps(np.zeros((1, 2**18)))
    with pytest.warns(UserWarning, match="will need .* free in storage_dir"):
        buffer.add(multi(a=batch, b=batch, c=batch, d=batch))


def test_a_disk_that_fills_up_refuses_the_add_and_loses_nothing(tmp_path):
    buffer = MultiAgentReplayBuffer(100_000, frame_stack=4, storage_dir=tmp_path)
    buffer.add(SampleBatch({"obs": stacks(10)}))
    before, files, many = buffer.get_state(), list(tmp_path.iterdir()), stacks(9000)
    with file_size_limit(1000), pytest.raises(ValueError, match=r"storage_dir .* has no room"):
        buffer.add(SampleBatch({"obs": many}))
    assert (buffer.get_state(), list(tmp_path.iterdir())) == (before, files)


def test_a_directory_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"storage_dir .*file.* cannot be used"):
        MultiAgentReplayBuffer(storage_dir=tmp_path / "file").add(SampleBatch({"obs": stacks(1)}))


def test_a_ring_that_grows_where_it_is_keeps_its_rows_through_refusals_and_widening(tmp_path):
    rng, count = np.random.default_rng(0), 0
    on_disk, plain = (
        MultiAgentReplayBuffer(7, replay_mode="lockstep", storage_dir=place, seed=0)
        for place in (tmp_path, None)
    )
    for turn in range(60):
        agents = rng.integers(1, 2 + turn)
        values = np.arange(count := count + agents, count + agents) + (0.5 if turn > 40 else 0)
        columns = {
            "obs": values[:, None].repeat(9, 1),
            "eps_id": [turn] * agents,
            "t": [0] * agents,
        }
        for buffer in (on_disk, plain):
            if turn:
                with pytest.raises(ValueError, match="'extra'"):
                    buffer.add(SampleBatch(columns | {"extra": np.zeros(agents, "V1")}))
            buffer.add(SampleBatch(columns))
        assert_same(on_disk.sample(20), plain.sample(20))
