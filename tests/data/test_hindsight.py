"""An observation is (env, episode, step), and so is its achieved goal. The real goal is -1."""

import collections
import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from scipy import stats

from rllib_mabuffers import EpisodeReplayBuffer, StepReplay, load

from .helpers import flat, sample_of


def seen(at):
    at = np.asarray(at, np.float32)
    return {"observation": at, "achieved_goal": at, "desired_goal": np.full_like(at, -1)}


def reward_fn(achieved, desired, infos):
    return -abs(achieved - desired).sum(-1) + [info["bonus"] for info in infos]


def terminated_fn(achieved, desired, _):
    return (achieved == desired).all(-1)


def filled(kind, capacity, envs, turns, seed, **hindsight):
    """The buffer, and for each episode the steps that are held and how it ended."""
    rng, options = (
        np.random.default_rng(seed),
        {"hindsight": {"reward_fn": reward_fn, **hindsight}, "seed": seed},
    )
    buffer = (
        StepReplay(capacity, num_envs=envs, autoreset=None, **options)
        if kind == "steps"
        else EpisodeReplayBuffer(capacity, **options)
    )
    at, log = np.stack([np.arange(envs), *np.zeros((2, envs), int)], 1), []
    for _ in range(turns):
        after, (terminated, truncated) = at + np.array([0, 0, 1]), rng.random((2, envs)) < 0.1
        if kind == "steps":
            buffer.add(
                seen(at),
                at[:, 0],
                np.full(envs, 0.5),
                seen(after),
                terminated,
                truncated,
                bonus=after[:, 2] / 8,
            )
        for env in range(envs) if kind == "steps" else rng.integers(envs, size=1):
            log.append((*at[env].tolist(), terminated[env], truncated[env]))
            if kind != "steps":
                chunk = SingleAgentEpisode(
                    str(at[env, :2]),
                    observations=[seen(at[env]), seen(after[env])],
                    actions=[0],
                    rewards=[0.5],
                    infos=[{"bonus": own[env, 2] / 8} for own in (at, after)],
                    t_started=at[env, 2],
                    terminated=terminated[env],
                    truncated=truncated[env],
                    len_lookback_buffer=0,
                )
                buffer.add(chunk)
            at[env] = [env, at[env, 1] + 1, 0] if terminated[env] or truncated[env] else after[env]
    episodes = collections.defaultdict(dict)
    for env, episode, step, *flags in log[-capacity:]:
        episodes[env, episode][step] = flags
    return buffer, episodes


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(["steps", "episodes"]),
    shape=st.tuples(st.integers(4, 60), st.integers(1, 4), st.integers(1, 50), st.integers(0, 99)),
    strategy=st.sampled_from(["future", "final", "episode"]),
    stops=st.booleans(),
    n_step=st.integers(1, 5),
)
def test_goals_rewards_and_sums_match_a_plain_reference(kind, shape, strategy, stops, n_step):
    ending = {"terminated_fn": terminated_fn} if stops else {}
    buffer, episodes = filled(kind, *shape, strategy=strategy, **ending)
    before = buffer.get_state()["episodes"]
    batch = sample_of(buffer, 40, n_step=n_step, gamma=0.5)
    assert buffer.get_state()["episodes"] == before
    assert (batch["obs"]["desired_goal"] == batch["new_obs"]["desired_goal"]).all()
    for n, (env, episode, start) in enumerate(batch["obs"]["observation"].astype(int).tolist()):
        held, (*where, goal) = episodes[env, episode], batch["obs"]["desired_goal"][n]
        steps = [step for step in range(start, start + n_step) if step in held]
        rewards, is_relabelled = [0.5] * len(steps), goal != -1
        if is_relabelled:
            allowed = {
                "future": [t for t in held if t >= start],
                "final": [max(held)],
                "episode": held,
            }
            assert where == [env, episode]
            assert goal - 1 in allowed[strategy]
            if stops and goal - 1 in steps:
                steps = steps[: steps.index(goal - 1) + 1]
            rewards = [(step + 1) / 8 - abs(step + 1 - goal) for step in steps]
        terminated, truncated = held[steps[-1]]
        if is_relabelled and stops:
            terminated = steps[-1] + 1 == goal
        assert batch["rewards"][n] == sum(0.5**k * reward for k, reward in enumerate(rewards))
        assert batch["new_obs"]["achieved_goal"][n].tolist() == [env, episode, steps[-1] + 1]
        found = [batch[name][n] for name in ("n_step", "terminateds", "truncateds")]
        assert found == [len(steps), terminated, truncated]


@pytest.mark.parametrize("kind", ["steps", "episodes"])
@pytest.mark.parametrize("strategy", ["future", "episode"])
def test_goals_are_drawn_evenly_among_the_steps_held(kind, strategy):
    buffer, episodes = filled(kind, 20, 3, 60, 1, strategy=strategy)
    assert any(min(held) > 0 for held in episodes.values())
    obs, expected = sample_of(buffer, 20_000)["obs"], {}
    for (env, episode), held in episodes.items():
        for start in held:
            goals = [t + 1 for t in held if strategy == "episode" or t >= start]
            expected |= {(env, episode, start, goal): 800 / len(goals) for goal in goals}
            expected[env, episode, start, -1] = 200
    found = collections.Counter(
        map(tuple, np.c_[obs["observation"], obs["desired_goal"][:, 2]].tolist())
    )
    assert found.keys() == expected.keys()
    assert stats.chisquare([found[key] for key in expected], list(expected.values())).pvalue > 1e-3


def test_each_agent_of_a_team_gets_a_goal_of_its_own():
    hindsight = {"reward_fn": terminated_fn, "strategy": "final", "share": 1}
    replay = StepReplay(9, agents=[0, 1], hindsight=hindsight)
    for t in range(3):
        obs, new_obs = ({a: seen([a, n]) for a in range(2 if t < 2 else 1)} for n in (t, t + 1))
        replay.add(
            obs, dict.fromkeys(obs, 0), dict.fromkeys(obs, 0), new_obs, {0: False, 1: t == 1}, False
        )
    batch = replay.sample(30)
    first = batch["batch_indexes"] < 2
    assert (batch["obs"]["desired_goal"][first] == [[0, 3], [1, 2]]).all()
    assert (batch["rewards"] == (batch["batch_indexes"][:, None] == [2, 1])).all()


@pytest.mark.parametrize("kind", ["steps", "episodes"])
def test_a_copy_keeps_the_functions_and_a_snapshot_asks_for_them(kind, tmp_path):
    buffer, _ = filled(kind, 20, 2, 20, 0)
    buffer.save(tmp_path / "buffer")
    with pytest.warns(UserWarning, match="had hindsight"):
        plain = load(tmp_path / "buffer")
    assert (sample_of(plain, 9)["rewards"] == 0.5).all()
    others = [copy.deepcopy(buffer), load(tmp_path / "buffer", hindsight={"reward_fn": reward_fn})]
    expected = sample_of(buffer, 30)["rewards"]
    assert all((sample_of(other, 30)["rewards"] == expected).all() for other in others)


@pytest.mark.parametrize(
    ("hindsight", "message"),
    [
        (reward_fn, "a dict with a function as reward_fn"),
        ({"reward_fn": reward_fn, "stratgy": "final"}, "unknown keys"),
        ({"reward_fn": reward_fn, "strategy": "past"}, "strategy"),
        ({"reward_fn": reward_fn, "share": 4}, "share"),
        ({"reward_fn": reward_fn, "terminated_fn": True}, "terminated_fn"),
        ({"reward_fn": reward_fn}, "needs Dict observations"),
    ],
)
def test_what_cannot_work_is_refused(new, hindsight, message):
    def use():
        buffer = new(9, hindsight=hindsight)
        buffer.add_dataset(flat([3]))
        sample_of(buffer, 9)

    with pytest.raises(ValueError, match=message):
        use()


@pytest.mark.parametrize("result", [lambda a: 0.0, lambda a: a[:, :1], lambda a: a[0]])
def test_a_result_of_another_shape_and_sequences_are_refused(result):
    buffer, _ = filled("steps", 9, 1, 9, 0, reward_fn=lambda achieved, *_: result(achieved))
    with pytest.raises(ValueError, match="reward_fn must give one number for each goal"):
        buffer.sample(50)
    with pytest.raises(ValueError, match="cannot give sequences"):
        buffer.sample_sequences(1, 2)
