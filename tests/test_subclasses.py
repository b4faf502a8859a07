"""What users do in subclasses of RLlib's buffers works in subclasses of ours."""

import copy
import pickle

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils import replay_buffers as rllib

import rllib_mabuffers
from rllib_mabuffers import (
    DQNConfig,
    MultiAgentPrioritizedEpisodeReplayBuffer,
    MultiAgentPrioritizedReplayBuffer,
    ShardedReplay,
)

from .algorithms.helpers import Counting, brief, trained, two_policies
from .batches.helpers import multi, steps
from .helpers import assert_same
from .saving.specimens import SPECIMENS


def dqn(kind, **buffer):
    config = two_policies(brief(DQNConfig(), Counting, type=kind, capacity=100, **buffer))
    return config.env_runners(rollout_fragment_length=10).rl_module(
        model_config={"fcnet_hiddens": [8], "head_fcnet_hiddens": [8]}
    )


class Remembering:
    """Has a setting of its own, and a count that only its state holds."""

    counts = {}  # noqa: RUF012

    def __init__(self, *args, goals=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.goals = goals

    def get_state(self):
        return super().get_state() | {"count": self.counts.get(id(self), 0)}

    def set_state(self, state):
        super().set_state(state)
        self.counts[id(self)] = state["count"]


for _name in {specimen.kind for specimen in SPECIMENS}:
    globals()[f"My{_name}"] = type(
        f"My{_name}", (Remembering, getattr(rllib_mabuffers, _name)), {"__module__": __name__}
    )


@pytest.mark.filterwarnings("ignore:frame_stack=4 saves nothing")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
@pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda specimen: specimen.name)
def test_a_copy_keeps_the_attributes_and_state_of_a_subclass(specimen, clone):
    buffer = globals()[f"My{specimen.kind}"](**specimen.options, goals=4, seed=5)
    for turn in range(7):
        specimen.calls(buffer, turn)
    Remembering.counts[id(buffer)] = 11
    twin = clone(buffer)
    assert (type(twin), twin.goals, twin.get_state()["count"]) == (type(buffer), 4, 11)
    assert_same(specimen.further(twin), specimen.further(buffer))


class Watched(MultiAgentPrioritizedEpisodeReplayBuffer):
    """Overrides with the signatures that RLlib calls."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.calls = []

    def sample(
        self, *, num_items, n_step, batch_length_T, lookback, min_batch_length_T, gamma, beta,
        sample_episodes,
    ):  # fmt: skip
        episodes = super().sample(num_items, n_step=n_step, gamma=gamma, beta=beta)
        self.calls.append({episode.module_id for episode in episodes})
        return episodes

    def update_priorities(self, priorities, module_id=None):
        self.calls.append((module_id, len(priorities)))
        super().update_priorities(np.full(len(priorities), 7.0), module_id)

    def get_state(self):
        return {"inner": super().get_state(), "calls": self.calls}

    def set_state(self, state):
        super().set_state(state["inner"])
        self.calls = state["calls"]


@pytest.mark.usefixtures("ray_running")
def test_our_algorithms_call_overridden_methods_as_rllibs_do(tmp_path):
    config = dqn(Watched).training(store_buffer_in_checkpoints=True)
    with trained(config.multi_agent(policies_to_train=["p0"])) as (algo, _):
        buffer = algo.local_replay_buffer
        assert buffer.calls[:2] == [{"p0"}, ("p0", 32)]
        assert buffer.priorities("p0").max() == pytest.approx(7)
        restored = Algorithm.from_checkpoint(algo.save_to_path(tmp_path))
    try:
        assert restored.local_replay_buffer.get_state() == buffer.get_state()
    finally:
        restored.stop()


class WithBonus(MultiAgentPrioritizedEpisodeReplayBuffer):
    def add(self, episodes, weight=None):
        for own in (own for episode in episodes for own in episode.agent_episodes.values()):
            bonus = [2 * reward for reward in own.get_rewards()]
            own.extra_model_outputs["bonus"] = InfiniteLookbackBuffer(bonus)
        super().add(episodes, weight)


class WithBonusAsEpisodes(WithBonus):
    def sample(self, *args, **kwargs):
        return super().sample(*args, **kwargs)


class BonusLearner(DQNTorchLearner):
    def compute_loss_for_module(self, *, batch, **kwargs):
        self.seen = batch["bonus"].tolist(), (2 * batch["rewards"]).tolist()
        return super().compute_loss_for_module(batch=batch, **kwargs)


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize("kind", [WithBonus, WithBonusAsEpisodes])
def test_a_column_that_add_makes_reaches_the_loss(kind):
    config = dqn(kind, include_extra_model_outputs=True).training(learner_class=BonusLearner)
    with trained(config) as (algo, _):
        bonus, expected = algo.learner_group._learner.seen
    assert (len(bonus), bonus) == (32, expected)


@pytest.mark.parametrize("package", [rllib, rllib_mabuffers])
def test_an_add_of_ones_own_fills_the_policies_buffers(package):
    class Slicing(package.MultiAgentPrioritizedReplayBuffer):
        def add_batch(self, batch):
            with self.add_batch_timer:
                for policy, rows in batch.policy_batches.items():
                    for piece in rows.timeslices(2):
                        self.replay_buffers[policy].add(piece, weight=float(piece["obs"].max()))
            self._num_added += batch.count

    buffer = Slicing(capacity=100, prioritized_replay_alpha=1.0)
    buffer.add_batch(multi(new=steps([1, 2, 3, 6])))
    assert (len(buffer), list(buffer.replay_buffers), buffer._num_added) == (2, ["new"], 4)
    assert buffer.add_batch_timer.mean > 0
    rows = buffer.sample(200, beta=1.0)["new"]
    weights = dict(zip(rows["obs"].ravel().tolist(), rows["weights"].tolist(), strict=True))
    assert weights == pytest.approx({1: 1, 2: 1, 3: 1 / 3, 6: 1 / 3})

    buffer.replay_buffers["copy"].set_state(buffer.replay_buffers["new"].get_state())
    assert set(buffer.sample(200, beta=1.0)["copy"]["obs"].ravel().tolist()) == {1, 2, 3, 6}


def test_a_policy_takes_the_state_of_rllibs_underlying_buffer():
    theirs, ours = rllib.MultiAgentPrioritizedReplayBuffer(), MultiAgentPrioritizedReplayBuffer()
    theirs.add(multi(a=steps([1, 2])))
    ours.add(multi(a=steps([7]), b=steps([8])))
    ours.replay_buffers["a"].set_state(theirs.replay_buffers["a"].get_state())
    held = {
        key: set(rows["obs"].ravel().tolist())
        for key, rows in ours.sample(99).policy_batches.items()
    }
    assert held == {"a": {1, 2}, "b": {8}}


def test_overriding_one_of_rllibs_private_steps_brings_a_warning():
    with pytest.warns(UserWarning, match=r"Mine\._add_to_underlying_buffer is never called"):

        class Mine(MultiAgentPrioritizedReplayBuffer):
            def _add_to_underlying_buffer(self, policy_id, batch):
                pass


def test_shards_warn_of_overrides_that_they_never_call():
    class Mine(MultiAgentPrioritizedReplayBuffer):
        def sample(self, *args, **kwargs):
            pass

    with pytest.warns(UserWarning, match=r"Mine\.sample"), pytest.raises(ValueError, match="capac"):
        ShardedReplay({"type": Mine, "capacity": 0}, 2)
