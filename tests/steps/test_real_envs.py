"""Real envs are played, and every transition is compared with a log of what the env did."""

import subprocess
import sys
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from mpe2 import simple_adversary_v3, simple_spread_v4

from rllib_mabuffers import StepReplay


class Logged(gym.Wrapper):
    """Keeps the steps of each episode, as the env itself made them."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **options):
        self.last, info = self.env.reset(**options)
        self.log.append([])
        return self.last, info

    def step(self, action):
        result = self.env.step(action)
        self.log[-1].append((self.last, int(action), *result[:4]))
        self.last = result[0]
        return result


def cartpole():
    return Logged(gym.make("CartPole-v1", max_episode_steps=14))


def transitions_of(episodes, n_step, gamma=0.5):
    found = set()
    for steps in episodes:
        for t, (obs, action, *_) in enumerate(steps):
            span = steps[t : t + n_step]
            reward = sum(gamma**k * step[3] for k, step in enumerate(span))
            _, _, new_obs, _, *flags = span[-1]
            found.add((obs.tobytes(), action, reward, new_obs.tobytes(), *flags, len(span)))
    return found


def sampled(replay, n_step):
    batch = replay.sample(25 * len(replay), n_step, 0.5)
    first = np.unique(batch["batch_indexes"], return_index=True)[1]
    assert len(first) == len(replay)
    names = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds", "n_step"]
    return {
        tuple(batch[n][i].tobytes() if "obs" in n else batch[n][i].item() for n in names)
        for i in first
    }


def assert_holds(replay, episodes):
    assert len(replay) == sum(map(len, episodes))
    for n_step in (1, 3):
        assert sampled(replay, n_step) == transitions_of(episodes, n_step)


def play(envs, replay, steps, obs, after=None):
    for _ in range(steps):
        actions = envs.action_space.sample()
        new_obs, rewards, terminateds, truncateds, infos = envs.step(actions)
        replay.add(obs, actions, rewards, new_obs, terminateds, truncateds, infos)
        obs = new_obs if after is None else after(new_obs, terminateds | truncateds)
    return obs


def started(envs, **options):
    envs.action_space.seed(0)
    return StepReplay.for_env(envs, 10_000, seed=0, **options), envs.reset(seed=0)[0]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_vector_envs_in_each_mode(kind, mode):
    envs = kind([cartpole] * 3, autoreset_mode=mode)
    other = next(each for each in AutoresetMode if each != mode)
    SyncVectorEnv([cartpole], autoreset_mode=other)  # It overwrites the class's metadata.
    replay, obs = started(envs)

    def reset_ended(obs, ended):
        return envs.reset(options={"reset_mask": ended})[0] if ended.any() else obs

    play(envs, replay, 100, obs, reset_ended if mode == AutoresetMode.DISABLED else None)
    episodes = [steps for log in envs.get_attr("log") for steps in log]
    envs.close()
    assert {steps[-1][4:] for steps in episodes if steps} >= {(True, False), (False, True)}
    assert_holds(replay, episodes)


def test_a_reset_by_hand_is_not_taken_for_the_reset_step():
    envs = SyncVectorEnv([cartpole] * 3)
    replay, obs = started(envs)
    with pytest.warns(UserWarning, match="A new episode starts") as caught:
        play(envs, replay, 100, obs, lambda obs, ended: envs.reset()[0] if ended.any() else obs)
    assert len(caught) == 1
    assert_holds(replay, [steps for log in envs.get_attr("log") for steps in log])


def test_the_reset_step_is_dropped_whatever_a_wrapper_makes_of_its_reward():
    envs = gym.wrappers.vector.TransformReward(SyncVectorEnv([cartpole] * 2), lambda r: r * 0 + 1)
    replay, obs = started(envs)
    play(envs, replay, 60, obs)
    assert_holds(replay, [steps for log in envs.unwrapped.get_attr("log") for steps in log])


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_env(autoreset):
    logged = cartpole()
    env = gym.wrappers.RecordEpisodeStatistics(logged)
    env = gym.wrappers.Autoreset(env) if autoreset else env
    replay, obs = started(env)
    play(env, replay, 100, obs, lambda obs, end: env.reset()[0] if end and not autoreset else obs)
    assert_holds(replay, logged.log)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_dict_and_tuple_spaces(mode):
    def make():
        env = cartpole()
        box = env.observation_space
        space = gym.spaces.Dict(x=box, more=gym.spaces.Tuple([box, gym.spaces.Discrete(2)]))
        return gym.wrappers.TransformObservation(
            env, lambda obs: {"x": obs, "more": (-obs, int(obs[0] > 0))}, space
        )

    envs = SyncVectorEnv([make] * 2, autoreset_mode=mode)
    replay, obs = started(envs)
    play(envs, replay, 50, obs)
    logged = transitions_of([steps for log in envs.get_attr("log") for steps in log], 1)
    batch = replay.sample(3000)
    for obs in batch["obs"], batch["new_obs"]:
        assert (obs["more"][0] == -obs["x"]).all()
        assert (obs["more"][1] == (obs["x"][:, 0] > 0)).all()
    pairs = zip(batch["obs"]["x"], batch["new_obs"]["x"], strict=True)
    assert {(a.tobytes(), b.tobytes()) for a, b in pairs} == {(t[0], t[3]) for t in logged}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ales_vector_env(mode):
    envs = AtariVectorEnv(
        "breakout",
        2,
        autoreset_mode=mode,
        max_num_frames_per_episode=90,
        img_height=21,
        img_width=21,
    )
    replay, obs = started(envs)
    episodes, current, was_done = [], [[], []], np.zeros(2, bool)
    for _ in range(70):
        actions = envs.action_space.sample()
        new_obs, rewards, terminateds, truncateds, infos = envs.step(actions)
        replay.add(obs, actions, rewards, new_obs, terminateds, truncateds, infos)
        done = terminateds | truncateds
        for env in np.flatnonzero(~was_done):
            final = done[env] and mode == AutoresetMode.SAME_STEP
            last = (infos["final_obs"] if final else new_obs)[env].copy()
            flags = bool(terminateds[env]), bool(truncateds[env])
            current[env].append((obs[env].copy(), actions[env], last, rewards[env], *flags))
            if done[env]:
                episodes.append(current[env])
                current[env] = []
        obs, was_done = new_obs, done & (mode == AutoresetMode.NEXT_STEP)
    envs.close()
    assert len(episodes) >= 4
    assert_holds(replay, episodes + current)


def test_a_pettingzoo_env_with_unlike_agents_and_a_state():
    env, log = simple_adversary_v3.parallel_env(max_cycles=7), defaultdict(list)
    replay, rng, states = StepReplay.for_env(env, 100, seed=0), np.random.default_rng(0), []
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        while env.agents:
            state, actions = env.state(), {agent: rng.integers(5) for agent in env.agents}
            new_obs, rewards, *rest = env.step(actions)
            replay.add(obs, actions, rewards, new_obs, *rest, state=state, new_state=env.state())
            states.append((state, env.state()))
            for agent in actions:
                values = obs, actions, rewards, new_obs, *rest[:2]
                log[agent].append([each[agent] for each in values])
            obs = new_obs
    with pytest.raises(ValueError, match="dict of lists"):
        replay.sample(1)
    teams = {"bad": ["adversary_0"], "good": ["agent_1", "agent_0"]}
    batch = replay.sample(500, agents=teams)
    assert (batch["agents"], set(batch["batch_indexes"])) == (teams, set(range(21)))
    names = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]
    for entry, step in enumerate(batch["batch_indexes"]):
        np.testing.assert_equal((batch["state"][entry], batch["new_state"][entry]), states[step])
        for team, agents in teams.items():
            for slot, agent in enumerate(agents):
                found = [batch[name][team][entry, slot] for name in names]
                np.testing.assert_equal(found, log[agent][step])


def test_for_env_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match=r"turn-based.*EpisodeReplayBuffer"):
        StepReplay.for_env(simple_spread_v4.env(), 10)
    with pytest.raises(ValueError, match="env first"):
        StepReplay.for_env(10, cartpole())
    vague = type("Vague", (), {"num_envs": 2, "step": print})()
    with pytest.raises(ValueError, match="give autoreset="):
        StepReplay.for_env(vague, 10)
    assert StepReplay.for_env(vague, 10, autoreset=None).capacity == 10
    with pytest.raises(ValueError, match="no possible_agents"):
        StepReplay.for_env(type("Open", (), {"agents": [], "step": print})(), 10)


def test_neither_ray_nor_torch_is_imported(tmp_path):
    program = """
import sys, gymnasium, rllib_mabuffers
envs = gymnasium.make_vec("CartPole-v1", 2)
replay = rllib_mabuffers.StepReplay.for_env(envs, 9, alpha=1)
obs, actions = envs.reset()[0], envs.action_space.sample()
new_obs, rewards, *rest = envs.step(actions)
replay.add(obs, actions, rewards, new_obs, *rest)
replay.update_priorities(next(replay.batches(2))["batch_indexes"], [1, 2])
replay.save("replay")
print(len(rllib_mabuffers.load("replay")), {"ray", "torch"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().strip() == "2 set()", done.stderr
