import functools

import pytest

from rllib_mabuffers import PrioritizedEpisodeReplayBuffer, StepReplay

KINDS = {
    "steps": StepReplay,
    "independent": PrioritizedEpisodeReplayBuffer,
    "synchronized": functools.partial(PrioritizedEpisodeReplayBuffer, replay_mode="synchronized"),
}


@pytest.fixture(params=KINDS)
def new(request):
    """Makes a prioritized buffer of each kind that takes data sets."""
    return functools.partial(KINDS[request.param], alpha=1, seed=0)
