import copy
import pickle

import numpy as np
import pytest
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils import replay_buffers as rllib

from rllib_mabuffers import MultiAgentPrioritizedReplayBuffer, MultiAgentReplayBuffer

from ..helpers import assert_same
from .helpers import CLASSES, P, distinct, multi, prioritized, steps

each_class = pytest.mark.parametrize("kind", CLASSES)


@each_class
def test_each_extends_rllibs_class_and_divides_capacity_once(kind):
    assert issubclass(kind, getattr(rllib, kind.__name__))
    buffer = kind(8, num_shards=4)
    buffer.add_batch(steps(range(5)))
    assert (len(buffer), buffer.capacity, buffer.num_added) == (2, 2, 5)


@pytest.mark.parametrize("typed", [1e6, "1e6", "1_000_000", " 1000000 ", np.int64(10**6)])
def test_numbers_as_people_type_them(typed):
    assert MultiAgentReplayBuffer(typed).capacity == 10**6


def test_words_enums_and_both_spellings():
    buffer = MultiAgentPrioritizedReplayBuffer(
        replay_mode="Lockstep",
        storage_unit=rllib.StorageUnit.FRAGMENTS,
        replay_zero_init_states="false",
        prioritized_replay_eps="1e-3",
        alpha="0.5",
        prioritized_replay_alpha=0.5,
        seed="None",
    )
    assert buffer.replay_mode is rllib.ReplayMode.LOCKSTEP
    assert buffer.storage_unit is rllib.StorageUnit.FRAGMENTS
    assert (buffer.prioritized_replay_eps, buffer.replay_zero_init_states) == (1e-3, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be a whole number of at least 1"),
        ({"capacity": "1,000"}, "capacity must be"),
        ({"capacity": 2.5}, "capacity must be"),
        ({"capacity": True}, "capacity must be"),
        ({"capacity": 2, "num_shards": 3}, "at least num_shards"),
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": 0.5, "prioritized_replay_alpha": 0.6}, "disagree"),
        ({"beta": [[5, 0], [1, 1]]}, "rising"),
        ({"storage_unit": "steps"}, "one of 'timesteps'"),
        ({"replay_mode": "lockstep", "storage_unit": "episodes"}, "lockstep"),
        ({"storage_unit": "sequences", "replay_burn_in": 1}, "replay_burn_in"),
        ({"underlying_buffer_config": {"type": rllib.ReservoirReplayBuffer}}, "Reservoir"),
    ],
)
@each_class
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(**options)


def test_an_unknown_key_warns_once_and_rllibs_keys_do_not():
    with pytest.warns(UserWarning, match="'capacty'. Did you mean 'capacity'") as caught:
        [MultiAgentReplayBuffer(capacty=5, worker_side_prioritization=True, beta=1) for _ in "ab"]
    assert len(caught) == 1


def test_an_underlying_prioritized_buffer_maps_onto_the_table():
    config = {"type": rllib.PrioritizedReplayBuffer, "alpha": 1, "beta": 0.5}
    buffer = MultiAgentReplayBuffer(underlying_buffer_config=config)
    buffer.add(steps([0, 1]))
    buffer.replay_buffers[P].update_priorities([1], [4.0])
    assert set(buffer.replay_buffers[P].sample(50)["weights"]) == {1, 0.5}


@each_class
def test_empty_samples_and_unknown_policies(kind):
    buffer = kind()
    buffer.add(None)
    assert_same(buffer.sample(4), MultiAgentBatch({}, 0))
    buffer.add(MultiAgentBatch({0: steps([1]), "b": steps([2])}, 1))
    with pytest.raises(ValueError, match=r"'typo'.*\[0, 'b'\]"):
        buffer.sample(4, policy_id="typo")
    assert {p: len(b) for p, b in buffer.sample(0).policy_batches.items()} == {0: 0, "b": 0}
    assert list(buffer.sample(4, policy_id=0).policy_batches) == [0]


def test_episodes_are_sent_to_the_right_class():
    with pytest.raises(ValueError, match="MultiAgentEpisodeReplayBuffer"):
        MultiAgentReplayBuffer().add([SingleAgentEpisode()])


def test_a_state_replaces_everything_and_a_smaller_buffer_keeps_the_newest():
    buffer = prioritized(4)
    buffer.add(multi(a=steps(range(6), weights=[1, 2, 3, 4, 5, 6])))
    state = buffer.get_state()
    kept = copy.deepcopy(state)
    buffer.add(multi(a=steps([9]), b=steps([9])))
    buffer.set_state(state)
    assert buffer.get_state() == state == kept
    assert (list(buffer.replay_buffers), distinct(buffer, "a")) == (["a"], [2, 3, 4, 5])
    smaller = prioritized(2)
    smaller.set_state(state)
    assert (distinct(smaller, "a"), smaller.priorities("a").tolist()) == ([4, 5], [5, 6])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(format_version=99), "newer"),
        (lambda state: state.clear(), "not from rllib_mabuffers"),
        (lambda state: state["options"].update(replay_mode="lockstep"), "replay_mode"),
        (lambda state: state["policies"][1].pop("table"), "malformed"),
        (lambda state: state["policies"][1]["table"]["selector"].update(tail=9), "policy 'b'"),
    ],
)
def test_a_refused_state_changes_nothing(damage, message):
    buffer = prioritized()
    buffer.add(multi(a=steps([1]), b=steps([2])))
    state = buffer.get_state()
    buffer.add(multi(a=steps([3])))
    before = buffer.get_state()
    damage(state)
    with pytest.raises(ValueError, match=message):
        buffer.set_state(state)
    assert buffer.get_state() == before


@each_class
def test_samples_repeat_by_seed_by_global_seed_and_across_pickling(kind):
    def filled(**options):
        buffer = kind(**options)
        buffer.add(steps(range(50)))
        return buffer

    assert_same(filled(seed=3).sample(20), filled(seed=3).sample(20))
    samples = []
    for global_seed in (1, 1, 2):
        np.random.seed(global_seed)  # noqa: NPY002
        samples.append(filled().sample(20)[P]["obs"].tolist())
    assert samples[0] == samples[1] != samples[2]
    buffer = filled()
    buffer.sample(5)
    assert_same(pickle.loads(pickle.dumps(buffer)).sample(20), buffer.sample(20))
