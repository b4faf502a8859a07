"""Joint samples of RLlib's episodes agree with the envs' own log."""

import numpy as np
import pytest
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_mabuffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer, load

from ..helpers import assert_same
from ..saving.specimens import FIXTURES
from .world import assert_all_samples, chunks_of, episode_of, random_episode


def synchronized(capacity=99, kind=PrioritizedEpisodeReplayBuffer, **options):
    return kind(capacity, replay_mode="synchronized", **{"seed": 0} | options)


def chunks_without_end(rng, state_in):
    while True:
        yield from chunks_of(random_episode(rng, True), lambda: rng.random() < 0.5, state_in)


@pytest.mark.filterwarnings("ignore:No step of the agents")
@pytest.mark.parametrize("state_in", ["obs", "infos"])
@pytest.mark.parametrize("seed", range(8))
def test_teams_that_shrink_and_grow_through_eviction_save_and_load(seed, state_in, tmp_path):
    rng, log = np.random.default_rng(seed), []
    kind = PrioritizedEpisodeReplayBuffer if seed % 2 else EpisodeReplayBuffer
    buffer = synchronized(int(rng.integers(5, 50)), kind, state_key="state")
    envs = [chunks_without_end(rng, state_in) for _ in range(3)]
    for _ in range(60):
        chunks = [next(envs[env]) for env in rng.integers(3, size=rng.integers(1, 4))]
        buffer.add([chunk for chunk, _ in chunks])
        for step in (step for _, steps in chunks for step in steps):
            step.id = len(log)
            log.append(step)
        if rng.random() < 0.15:
            buffer.save(tmp_path / "buffer")
            buffer = load(tmp_path / "buffer")
        if rng.random() < 0.3:
            assert_all_samples(buffer, log, max(0, len(log) - buffer.capacity), rng)


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
@pytest.mark.parametrize("state_in", ["obs", "infos"])
def test_other_samples_are_the_same_with_the_state_stored_once(state_in, mode):
    lean, whole = (
        PrioritizedEpisodeReplayBuffer(30, replay_mode=mode, state_key=key, seed=0)
        for key in ("state", None)
    )
    chunks = chunks_without_end(np.random.default_rng(0), state_in)
    for _ in range(40):
        chunk = next(chunks)[0]
        lean.add(chunk), whole.add(chunk)
        for options in ({"n_step": 2}, {"batch_length_T": 3, "lookback": 1}):
            a, b = (each.sample_batch(9, include_infos=True, **options) for each in (lean, whole))
            assert_same(
                *({m: dict(rows) for m, rows in own.policy_batches.items()} for own in (a, b))
            )
    a, b = ([own.get_observations() for own in each.sample(9)] for each in (lean, whole))
    assert_same(a, b)
    assert lean.get_module_ids() == whole.get_module_ids()
    assert lean.get_num_agent_timesteps() == whole.get_num_agent_timesteps()
    assert "@state" not in str(lean.get_metrics())
    assert lean.stats()["state"]["num_entries"] == 30


def two_agents(state_of_b):
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "m")
    episode.add_env_reset(observations={"a": {"state": 0}, "b": {"state": 0}})
    both = dict.fromkeys("ab", 0)
    episode.add_env_step({"a": {"state": 1}, "b": {"state": state_of_b}}, both, both)
    return episode


def test_a_state_that_differs_or_is_missing_is_refused():
    buffer = synchronized(state_key="state")
    buffer.add(two_agents(1))
    before = buffer.get_state()
    with pytest.raises(ValueError, match=r"'[ab]' and '[ab]' disagree on the state"):
        buffer.add([two_agents(1), two_agents(2)])
    assert buffer.get_state() == before
    with pytest.raises(ValueError, match="state_key='world' is in neither"):
        synchronized(state_key="world").add(two_agents(1))
    with pytest.raises(ValueError, match="it has state_key='state'"):
        synchronized().set_state(before)


def test_turn_based_data_and_independent_buffers_are_refused():
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "m")
    episode.add_env_reset(observations={0: 0})
    for t in range(5):
        episode.add_env_step({(t + 1) % 2: t + 1}, {t % 2: 0}, {t % 2: 0})
    buffer = synchronized()
    buffer.add(episode)
    for sample in (buffer.sample_joint, buffer.sample_sequences):
        with pytest.raises(ValueError, match="Use sample_batch for turn-based"):
            sample(1)
    with pytest.raises(ValueError, match="replay_mode='synchronized'"):
        EpisodeReplayBuffer().sample_joint(1)


def test_a_lost_chunk_splits_an_episode_and_it_is_never_whole():
    chunks = [c for c, _ in chunks_of(episode_of({"a": (0, 5), "b": (0, 5)}), lambda: True, "obs")]
    buffer = synchronized()
    buffer.add(chunks[:2] + chunks[3:])
    assert buffer.sample_sequences(99, 9)["loss_mask"].sum(axis=1).max() == 2
    with pytest.raises(ValueError, match="no finished episode"):
        buffer.sample_sequences(1)


def test_agents_default_to_those_held_and_an_absent_one_is_named():
    buffer = synchronized()
    buffer.add(two_agents(1))
    assert buffer.sample_joint(1)["agents"] == ["a", "b"]
    with pytest.warns(UserWarning, match=r"\['x'\] is held"):
        assert buffer.sample_joint(1, agents=["x", "b"])["alive"].tolist() == [[False, True]]
    buffer.update_priorities(buffer.sample_sequences(1, 2)["batch_indexes"], [[3, np.nan]])
    assert buffer.priorities() == pytest.approx([3])


def test_a_snapshot_of_the_first_release_gives_joint_samples():
    buffer = load(FIXTURES / "v1" / "synchronized.zip")
    batch = buffer.sample_sequences(99, agents=[0, 1])
    assert (batch["alive"] == [[True, True], [True, False]]).all()
    assert (batch["obs"][:, 1:, 0] - batch["obs"][:, :-1, 0] == 1).all()
    assert set(batch["batch_indexes"]) == {30, 36}


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("death", [1, 2, 3])
def test_a_time_limit_is_no_termination_though_a_teammate_has_died(death, cut):
    """RLlib gives the survivor both flags."""
    episode, buffer = MultiAgentEpisode(agent_to_module_mapping_fn=lambda *_: "m"), synchronized()
    episode.add_env_reset(observations={"a": 0, "b": 0})
    for t in (1, 2, 3):
        seen = dict.fromkeys("ab" if t <= death else "a", t)
        flags = {"terminateds": {"b": True} if t == death else {}, "truncateds": {"a": t == 3}}
        episode.add_env_step(seen, seen, seen, **flags)
        if cut and t < 3:
            buffer.add(episode)
            episode = episode.cut(len_lookback_buffer=1)
    buffer.add(episode)
    batch = buffer.sample_sequences(1)
    assert np.argwhere(batch["terminateds"][0]).tolist() == [[death - 1, 1]]
    assert np.argwhere(batch["truncateds"][0]).tolist() == [[2, 0]]
