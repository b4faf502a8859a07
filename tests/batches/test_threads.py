import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rllib_mabuffers import MultiAgentMixInReplayBuffer

from .helpers import multi, prioritized, steps


@pytest.fixture
def _eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def stamped(value):
    rows = np.full((7, 300), value)
    return multi(a=steps(rows, new_obs=rows, rewards=rows[:, 0], infos=[{"v": value}] * 7))


@pytest.mark.usefixtures("_eager_switching")
@pytest.mark.parametrize(
    "build",
    [
        lambda: prioritized(50),
        lambda: prioritized(50, replay_mode="lockstep"),
        lambda: MultiAgentMixInReplayBuffer(50, min_sample_size=16),
    ],
)
def test_no_row_is_torn(build):
    buffer = build()
    buffer.add(stamped(0))

    def add():
        for value in range(400):
            buffer.add(stamped(value))

    def learn():
        for turn in range(400):
            source = buffer
            if turn % 40 == 0:
                source = build()
                source.set_state(buffer.get_state())
            batch = source.sample(16)["a"]
            assert (batch["obs"] == batch["rewards"][:, None]).all()
            assert (batch["new_obs"] == batch["obs"]).all()
            assert [info["v"] for info in batch["infos"]] == batch["rewards"].tolist()
            buffer.update_priorities({"a": (batch["batch_indexes"], batch["rewards"])})

    with ThreadPoolExecutor(4) as pool:
        for job in [pool.submit(work) for work in (add, add, learn, learn)]:
            job.result()
    assert (buffer.num_added, len(buffer)) == (801 * 7, 50)
