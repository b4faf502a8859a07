"""Joint samples of a `StepReplay` agree with the envs' own log."""

import numpy as np
import pytest

from rllib_mabuffers import StepReplay, load

from .world import AGENTS, add_arrays, add_dicts, assert_all_samples, steps_without_end


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("seed", range(8))
def test_teams_that_shrink_and_grow_through_eviction_save_and_load(seed, num_envs, tmp_path):
    rng, log, head = np.random.default_rng(seed), [], 0
    capacity = int(rng.integers(3, 40))
    replay = StepReplay(
        capacity, num_envs=num_envs, autoreset=None, agents=AGENTS, alpha=seed % 2, seed=seed
    )
    envs = [steps_without_end(rng, overlap=bool(num_envs)) for _ in range(num_envs or 1)]
    for _ in range(80):
        steps = [next(env) for env in envs]
        add_arrays(replay, steps) if num_envs else add_dicts(replay, steps[0])
        for step in steps:
            step.id = len(log)
            log.append(step)
        if rng.random() < 0.15:
            replay.save(tmp_path / "replay")
            capacity = max(3, capacity + int(rng.integers(-3, 4)))
            head = max(head, len(log) - len(replay))
            replay = load(tmp_path / "replay", capacity=capacity)
        head = max(head, len(log) - capacity)
        assert len(replay) == len(log) - head
        if rng.random() < 0.3:
            assert_all_samples(replay, log, head, rng)


def test_runs_keep_their_ends_when_their_slots_are_compacted():
    replay, obs = StepReplay(600, num_envs=2, autoreset=None, seed=0), np.array([0.0, 0.5])
    for t in range(700):
        replay.add(obs, [0, 0], [1, 1], obs + 1, [False, t < 300], [False, False])
        obs = obs + 1
    assert replay.get_state()["episodes"]["modules"][0]["runs"]["ends"]["size"] < 200
    batch = replay.sample(2000, n_step=1000, gamma=1)
    assert (batch["new_obs"] - batch["obs"] % 1 == 700).all()
    assert (batch["rewards"] == 700 - batch["obs"] // 1).all()


@pytest.mark.parametrize("padded", [True, False])
def test_an_agent_that_is_observed_but_never_acts_joins_no_two_episodes(padded):
    replay = StepReplay(9, agents=["a", "b"])
    for t in (0, 1, 10, 11):
        team = "ab" if padded else "a"
        obs, actions, rewards = (dict.fromkeys(team, value) for value in (t, 0, 0.0))
        ends, alive = dict.fromkeys(team, False) | {"a": t % 10 == 1}, {"a": True, "b": False}
        new_obs = dict.fromkeys("ab", t + 1)
        replay.add(obs, actions, rewards, new_obs, ends, False, alive=alive if padded else None)
    assert [own["obs"][:, 0].tolist() for own in replay.iter_episodes()] == [[0, 1], [10, 11]]
