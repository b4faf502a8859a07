"""Episodes end where the flags and the mode say, and input that contradicts them is refused."""

import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from rllib_mabuffers import StepReplay, load
from rllib_mabuffers.core import nests

from .helpers import (
    Logged,
    assert_holds,
    assert_refused,
    cartpole,
    held,
    logs_of,
    play,
    sampled,
    started,
    transitions_of,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:rllib_mabuffers")
NO = np.zeros(2, bool)


def resetting(envs):
    """What a loop does after each step, so that envs without autoreset go on."""

    def after(obs, ended):
        is_due = ended.any() and envs.unwrapped.autoreset_mode == AutoresetMode.DISABLED
        return envs.reset(options={"reset_mask": ended})[0] if is_due else obs

    return after


def test_num_envs_needs_a_mode_and_a_snapshot_keeps_its_own(tmp_path):
    with pytest.raises(ValueError, match=r"num_envs.*autoreset='next_step'.*'same_step'.*None"):
        StepReplay(9, num_envs=4)
    for mode in (None, "next_step", "same_step"):
        StepReplay(9, num_envs=4, autoreset=mode).save(tmp_path / "replay")
        for replay in (load(tmp_path / "replay"), load(tmp_path / "replay", num_envs=2)):
            assert pickle.loads(pickle.dumps(replay)).get_state()["options"]["autoreset"] == mode
    StepReplay(9).save(tmp_path / "replay")
    with pytest.raises(ValueError, match="say how the envs reset"):
        load(tmp_path / "replay", num_envs=2)


@pytest.mark.parametrize("declared", [None, "next_step"])
def test_a_final_observation_under_another_mode_is_refused(declared):
    envs = SyncVectorEnv([cartpole] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    replay, obs = started(envs, autoreset=declared)
    with pytest.raises(ValueError, match="Give autoreset='same_step'"):
        play(envs, replay, 20, obs)
    assert not (held(replay)["terminateds"] | held(replay)["truncateds"]).any()


def test_a_loop_may_put_the_final_observations_in_place_itself():
    envs = SyncVectorEnv([cartpole] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    replay, obs = started(envs, autoreset=None)

    def add(obs, actions, rewards, new_obs, terminateds, truncateds, infos):
        real = new_obs.copy()
        for env in np.flatnonzero(terminateds | truncateds):
            real[env] = infos["final_obs"][env]
        replay.add(obs, actions, rewards, real, terminateds, truncateds, infos)

    play(envs, SimpleNamespace(add=add), 60, obs)
    assert_holds(replay, logs_of(envs))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("limit", [1, 2, 3, 14])
def test_a_normaliser_between_the_env_and_add_is_refused_before_a_reset_is_stored(mode, limit):
    makers = [lambda n=n: gym.make("CartPole-v1", max_episode_steps=n) for n in (limit, 9, 14)]
    envs, moments = SyncVectorEnv(makers, autoreset_mode=mode), RunningMeanStd(shape=4)
    replay, obs = started(envs)

    def add(obs, actions, rewards, new_obs, *rest):
        moments.update(new_obs)
        obs, new_obs = ((each - moments.mean) / moments.var**0.5 for each in (obs, new_obs))
        replay.add(obs, actions, rewards, new_obs, *rest)

    refusal = pytest.raises(ValueError, match=r"keeps differing.*running normaliser")
    with pytest.warns(UserWarning, match="A new episode starts"), refusal:
        play(envs, SimpleNamespace(add=add), 15, obs, resetting(envs))
    assert (held(replay)["rewards"] == 1).all()


def test_a_normaliser_around_the_vector_env_gives_right_rows():
    envs = gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([cartpole] * 3))
    replay, obs = started(envs)
    seen = [obs]
    play(envs, replay, 80, obs, lambda obs, _: seen.append(obs) or obs)
    episodes = []
    for env, log in enumerate(envs.unwrapped.get_attr("log")):
        stream = (obs[env] for obs in seen)
        for steps in log:
            views = [next(stream) for _ in range(len(steps) + 1)]
            episodes.append([(views[t], s[1], views[t + 1], *s[3:]) for t, s in enumerate(steps)])
    assert_holds(replay, episodes)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("dress", [lambda x: x, torch.from_numpy, lambda x: {"x": (x[:], x)}])
def test_an_env_that_reuses_its_arrays_is_refused_at_once(mode, dress):
    envs = SyncVectorEnv([cartpole] * 3, copy=False, autoreset_mode=mode)
    replay, obs = started(envs)
    new_obs, *rest = envs.step(actions := envs.action_space.sample())
    with pytest.raises(ValueError, match=r"copy=False.*Copy obs"):
        replay.add(dress(obs), actions, rest[0], dress(new_obs), *rest[1:])
    assert not len(replay)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_copy_of_obs_makes_such_an_env_right(mode):
    envs = SyncVectorEnv([lambda: gym.wrappers.TransformObservation(cartpole(), np.copy, None)] * 3,
                         copy=False, autoreset_mode=mode)  # fmt: skip
    replay, obs = started(envs)
    play(envs, replay, 50, obs.copy(), lambda *step: resetting(envs)(*step).copy())
    assert_holds(replay, logs_of(envs))


def test_one_env_may_repeat_an_array_but_not_overwrite_it():
    replay, obs = StepReplay(9), np.zeros(2)
    step = {"obs": obs, "actions": 0, "rewards": 1, "new_obs": obs}
    step |= {"terminateds": False, "truncateds": False}
    replay.add(**step), replay.add(**step)
    obs += 1
    assert_refused(replay, step, "Copy obs")


def frozen_lake():
    return Logged(gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=2))


@pytest.mark.parametrize("ids", [None, [1, 0], np.array([True, True])])
def test_a_reset_by_hand_that_observations_cannot_show(ids):
    envs = SyncVectorEnv([frozen_lake] * 2)
    replay, obs = started(envs)

    def after(obs, ended):
        if not ended.any():
            return obs
        replay.mark_reset(ids)
        return envs.reset()[0]

    play(envs, replay, 60, obs, after)
    assert sum(steps[-1][2] == 0 for steps in logs_of(envs) if steps) > 9
    assert_holds(replay, logs_of(envs))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("marks", [True, False])
def test_resets_by_hand_of_some_envs_at_any_time(mode, marks, recwarn):
    envs, rng = SyncVectorEnv([cartpole] * 3, autoreset_mode=mode), np.random.default_rng(0)
    replay, obs = started(envs)

    def after(obs, ended):
        chosen = (rng.random(3) < 0.2) | (ended & (mode == AutoresetMode.DISABLED))
        if marks:
            replay.mark_reset(chosen)
        return envs.reset(options={"reset_mask": chosen})[0] if chosen.any() else obs

    play(envs, replay, 300, obs, after)
    assert sum("mark_reset" in str(caught.message) for caught in recwarn) == (not marks)
    assert_holds(replay, logs_of(envs))


@pytest.mark.parametrize("limits", [[1], [1, 1], [1, 14], [2, 14, 14]])
def test_a_loop_may_reset_all_envs_whenever_one_ends(limits, recwarn):
    envs = SyncVectorEnv(
        [lambda n=n: Logged(gym.make("CartPole-v1", max_episode_steps=n)) for n in limits]
    )
    replay, obs = started(envs)
    play(envs, replay, 8, obs, lambda obs, ended: envs.reset()[0] if ended.any() else obs)
    assert sum("mark_reset" in str(caught.message) for caught in recwarn) == (14 in limits)
    assert_holds(replay, logs_of(envs))


def test_a_contextual_bandit_may_give_its_context_twice():
    replay, contexts = StepReplay(9, num_envs=2, autoreset=None), np.arange(6.0).reshape(3, 2)
    for context in contexts:
        replay.add(context, [0, 1], [1, 0], context, ~NO, NO)
    assert held(replay)["obs"].tolist() == contexts.ravel().tolist()


def test_unrelated_steps_are_taken_after_mark_reset():
    replay = StepReplay(99)
    for t in range(30):
        replay.mark_reset()
        replay.add(2 * t, 0, 1, 2 * t + 1, False, False)
    assert (held(replay, 3)["new_obs"] == held(replay, 3)["obs"] + 1).all()
    with pytest.raises(ValueError, match="env_ids is for a buffer with num_envs"):
        replay.mark_reset([0])


def in_turn(*names):
    """Two steps of two envs. The second env reaches a time limit, and is reset in that step."""
    values = np.array([[0.0, 10], [1, 50], [2, 51]])
    steps = [
        {"obs": values[t], "actions": [0, 0], "rewards": [1, 1], "new_obs": values[t + 1]}
        | dict.fromkeys(names, -values[t])
        | {f"new_{name}": -values[t + 1] for name in names}
        | {"terminateds": NO, "truncateds": [False, t == 0]}
        for t in range(2)
    ]
    return steps[0] | {"infos": {"final_obs": np.array([0.0, 11])}}, steps[1]


@pytest.mark.parametrize("name", ["state", "mask"])
@pytest.mark.parametrize("how", ["in the infos", "in its place", "missing", "terminated"])
def test_the_last_state_or_mask_of_an_env_that_resets_at_once(name, how):
    replay, (first, second) = StepReplay(9, num_envs=2, autoreset="same_step"), in_turn(name)
    if how == "in the infos":
        first["infos"] |= {f"final_{name}": [None, -11.0]}
    elif how == "in its place":
        first[f"new_{name}"] = np.array([-1.0, -11])
    elif how == "terminated":
        first["terminateds"], first["truncateds"] = first["truncateds"], NO
    replay.add(**first)
    replay = pickle.loads(pickle.dumps(replay))
    if how == "missing":
        assert_refused(replay, second, rf"infos\['final_{name}'\]")
        return
    replay.add(**second)
    last = -50 if how == "terminated" else -11
    assert held(replay, 5)[f"new_{name}"].tolist() == [-2, last, -2, -51]


@pytest.mark.parametrize("reads", ["the last mask", "the next episode's", "a constant"])
def test_a_mask_may_repeat_across_a_time_limit_by_chance_but_not_always(reads):
    envs = SyncVectorEnv(
        [lambda: Logged(gym.make("Taxi-v3", max_episode_steps=4))] * 3,
        autoreset_mode=AutoresetMode.SAME_STEP,
    )
    replay, obs = started(envs)

    def masks(states):
        if reads == "a constant":
            return np.ones((3, 6), np.float32)
        return np.array([envs.envs[0].unwrapped.action_mask(state) for state in states])

    def add(obs, actions, rewards, new_obs, terminateds, truncateds, infos):
        last = new_obs
        if reads == "the last mask" and "final_obs" in infos:
            last = np.where(infos["_final_obs"], infos["final_obs"], new_obs)
        step = obs, actions, rewards, new_obs, terminateds, truncateds, infos
        replay.add(*step, mask=masks(obs), new_mask=masks(last))

    if reads == "the next episode's":
        with pytest.raises(ValueError, match="final_mask"):
            play(envs, SimpleNamespace(add=add), 30, obs)
    else:
        play(envs, SimpleNamespace(add=add), 300, obs)
        assert len(replay) == 900


def test_a_final_image_that_was_not_scaled_as_the_others_is_refused():
    pixels = np.uint8([[10, 20], [30, 40]])
    step = {"obs": pixels / 255, "actions": [0, 0], "rewards": [0, 0], "new_obs": pixels / 255}
    step |= {"terminateds": NO, "truncateds": ~NO, "infos": {"final_obs": pixels}}
    assert_refused(StepReplay(9, num_envs=2, autoreset="same_step"), step, "Transform the final")


def test_the_order_of_a_final_observations_keys_does_not_matter():
    pixels, speeds = np.uint8([10, 20]), np.array([0.5, 1.5])
    obs, final = {"pixels": pixels, "speed": speeds}, {"speed": speeds + 1, "pixels": pixels + 1}
    replay = StepReplay(9, num_envs=2, autoreset="same_step")
    new_obs = nests.map_leaves(np.copy, obs)
    replay.add(obs, [0, 0], [0, 0], new_obs, NO, ~NO, {"final_obs": final})
    np.testing.assert_equal(held(replay)["new_obs"], final)


FINAL = {"x": np.float32([11, 12])}
DENSE = {"x": torch.tensor([[0.0, 0], [11, 12]])}
FORMS = {
    "Gymnasium 1": {"final_obs": nests.objects([None, FINAL]), "_final_obs": [False, True]},
    "Gymnasium 0.29": {
        "final_observation": nests.objects([None, FINAL]),
        "_final_observation": np.array([False, True]),
    },
    "Stable-Baselines3": [{}, {"terminal_observation": FINAL, "TimeLimit.truncated": True}],
    "a tuple": ({}, {"final_observation": FINAL}),
    "Isaac Lab": {"final_obs": DENSE, "log": {"mean": torch.tensor(1.0)}},
}


@pytest.mark.parametrize("form", FORMS)
def test_final_observations_as_each_library_gives_them(form):
    replay = StepReplay(9, num_envs=2, autoreset="same_step")
    obs, new_obs = {"x": torch.zeros(2, 2)}, {"x": torch.ones(2, 2)}
    replay.add(obs, [0, 0], [1, 1], new_obs, NO, [False, True], FORMS[form])
    assert held(replay)["new_obs"]["x"].tolist() == [[1, 1], [11, 12]]
    assert (new_obs["x"] == 1).all()


@pytest.mark.parametrize(
    "infos",
    [
        {"a": {"final_obs": torch.tensor([0.0, 7])}, "b": {"final_obs": torch.tensor([0.0, 8])}},
        {"final_obs": {"a": [0.0, 7], "b": [0.0, 8]}},
        {"final_obs": np.array([[0.0, 0], [7, 8]])},
        [{}, {"a": {"terminal_observation": 7.0}, "b": {"terminal_observation": 8.0}}],
    ],
)
@pytest.mark.parametrize("by_agent", [True, False])
def test_a_teams_final_observations(infos, by_agent):
    zeros, ones = np.zeros((2, 2)), np.ones((2, 2))
    values = [{"a": v[0], "b": v[1]} if by_agent else v for v in (zeros, zeros, ones, ones)]
    step = dict(zip(["obs", "actions", "rewards", "new_obs"], values, strict=True))
    step |= {"terminateds": NO, "truncateds": [False, True], "infos": infos}
    replay = StepReplay(9, num_envs=2, agents=["a", "b"], autoreset="same_step")
    assert_refused(replay, step | {"infos": {"a": {"final_obs": [0, 7]}}}, "final_obs")
    replay.add(**step)
    assert held(replay)["new_obs"].tolist() == [[1, 1], [7, 8]]
    assert_refused(StepReplay(9, num_envs=2, agents=["a", "b"], autoreset=None), step, "same_step")


def test_the_next_episode_may_lack_an_agent_that_has_a_final_observation():
    replay, both = StepReplay(9, agents=["a", "b"], autoreset="same_step"), {"a": 0, "b": 0}
    replay.add(both, both, both, {"a": 5}, True, False, {"final_obs": {"a": 1, "b": 2}})
    assert held(replay)["new_obs"].tolist() == [[1, 2]]


def test_dones_that_include_time_limits_are_refused_as_terminateds():
    step = in_turn()[0] | {"terminateds": [False, True], "truncateds": NO}
    step["infos"] = [{}, {"terminal_observation": 11.0, "TimeLimit.truncated": True}]
    assert_refused(StepReplay(9, num_envs=2, autoreset="same_step"), step, "dones & ~truncateds")


@pytest.mark.parametrize(
    ("attributes", "mode", "agents"),
    [
        ({"env_is_wrapped": print, "metadata": {"autoreset_mode": "NextStep"}}, "same_step", None),
        (
            {"possible_agents": ["a"], "metadata": {"autoreset_mode": "SameStep"}},
            "same_step",
            ["a"],
        ),
    ],
    ids=["Stable-Baselines3", "Isaac Lab's teams"],
)
def test_for_env_knows_other_vector_envs(attributes, mode, agents):
    replay = StepReplay.for_env(SimpleNamespace(num_envs=2, step=print, **attributes), 9)
    options = replay.get_state()["options"]
    assert (options["autoreset"], options["agents"]) == (mode, agents)


@pytest.mark.parametrize("mode", ["next_step", "same_step", None])
@pytest.mark.parametrize("seed", range(4))
def test_envs_that_step_in_any_order_through_eviction_save_and_load(mode, seed):
    rng, envs = np.random.default_rng(seed), [cartpole() for _ in range(4)]
    capacity = [999, 7][seed % 2]
    replay = StepReplay(capacity, num_envs=4, autoreset=mode, alpha=1, seed=0)
    last, is_over, added = [env.reset(seed=seed)[0] for env in envs], [False] * 4, []
    for _ in range(120):
        ids, steps = rng.permutation(4)[: rng.integers(1, 5)], []
        for n in ids:
            obs, action, info = last[n], rng.integers(2), {}
            if is_over[n]:
                new_obs, reward, flags = envs[n].reset()[0], 0.0, [False, False]
            else:
                new_obs, reward, *flags, _ = envs[n].step(action)
            last[n], is_over[n] = new_obs, any(flags) and mode == "next_step"
            if any(flags) and not is_over[n]:
                last[n] = envs[n].reset()[0]
                new_obs, info = (last[n], {"final_obs": new_obs}) if mode else (new_obs, {})
            steps.append((obs, action, reward, new_obs, *flags, info))
        *values, infos = zip(*steps, strict=True)
        replay.add(*map(np.array, values), list(infos), env_ids=ids, weight=ids + 1, env=ids)
        added += [step[0].tobytes() for _, step in sorted(zip(ids, steps, strict=True)) if step[2]]
        if rng.random() < 0.1:
            replay = pickle.loads(pickle.dumps(replay))
        if rng.random() < 0.1:
            batch = held(replay, 3, 0.5)
            assert [obs.tobytes() for obs in batch["obs"]] == added[-capacity:]
            assert (replay.priorities() == batch["env"] + 1).all()
            logged = transitions_of([steps for env in envs for steps in env.log], 3)
            assert sampled(replay, 3).keys() <= logged.keys()
    replay.add([], [], [], [], [], [], env_ids=[])
    assert len(replay) == min(capacity, len(added))
