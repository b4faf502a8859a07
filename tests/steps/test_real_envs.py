"""Real envs are played, and every transition is compared with a log of what the env did."""

import pickle
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from mpe2 import simple_adversary_v3
from pettingzoo.butterfly import knights_archers_zombies_v11

from rllib_mabuffers import StepReplay, load

from .helpers import Logged, assert_holds, cartpole, held, logs_of, play, started, transitions_of


def normalised_cartpole():
    return Logged(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1", max_episode_steps=14)))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "make"),
    [(SyncVectorEnv, cartpole), (SyncVectorEnv, normalised_cartpole), (AsyncVectorEnv, cartpole)],
)
def test_vector_envs_in_each_mode(kind, make, mode):
    envs = kind([make] * 3, autoreset_mode=mode)
    other = next(each for each in AutoresetMode if each != mode)
    SyncVectorEnv([cartpole], autoreset_mode=other)  # It overwrites the class's metadata.
    replay, obs = started(envs)

    def reset_ended(obs, ended):
        return envs.reset(options={"reset_mask": ended})[0] if ended.any() else obs

    play(envs, replay, 100, obs, reset_ended if mode == AutoresetMode.DISABLED else None)
    episodes = logs_of(envs)
    envs.close()
    assert {steps[-1][4:] for steps in episodes if steps} >= {(True, False), (False, True)}
    assert_holds(replay, episodes)


def test_a_reset_by_hand_is_not_taken_for_the_reset_step():
    envs = SyncVectorEnv([cartpole] * 3)
    replay, obs = started(envs)
    with pytest.warns(UserWarning, match="A new episode starts") as caught:
        play(envs, replay, 100, obs, lambda obs, ended: envs.reset()[0] if ended.any() else obs)
    assert len(caught) == 1
    assert_holds(replay, logs_of(envs))


def test_the_reset_step_is_dropped_whatever_a_wrapper_makes_of_its_reward():
    envs = gym.wrappers.vector.TransformReward(SyncVectorEnv([cartpole] * 2), lambda r: r * 0 + 1)
    replay, obs = started(envs)
    play(envs, replay, 60, obs)
    assert_holds(replay, logs_of(envs))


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
    logged = transitions_of(logs_of(envs), 1)
    batch = replay.sample(3000)
    for obs in batch["obs"], batch["new_obs"]:
        assert (obs["more"][0] == -obs["x"]).all()
        assert (obs["more"][1] == (obs["x"][:, 0] > 0)).all()
    pairs = zip(batch["obs"]["x"], batch["new_obs"]["x"], strict=True)
    assert {(a.tobytes(), b.tobytes()) for a, b in pairs} == {(t[0], t[3]) for t in logged}


def breakout(**options):
    return AtariVectorEnv("breakout", 2, img_height=21, img_width=21, **options)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("lives", ["life_loss_info", "episodic_life", None])
def test_ales_vector_env_with_lost_lives(mode, lives, tmp_path):
    envs = breakout(
        autoreset_mode=mode, max_num_frames_per_episode=330, **({lives: True} if lives else {})
    )
    replay, obs = started(envs)
    episodes, current, frames, goes_on = [], [[], []], np.zeros(2), 0
    for _ in range(200):
        actions = envs.action_space.sample()
        new_obs, rewards, terminateds, truncateds, infos = envs.step(actions)
        replay.add(obs, actions, rewards, new_obs, terminateds, truncateds, infos)
        done, is_same_step = terminateds | truncateds, mode == AutoresetMode.SAME_STEP
        for env in np.flatnonzero(is_same_step | (infos["episode_frame_number"] > frames)):
            was_reset = infos["episode_frame_number"][env] < frames[env]
            last = (infos["final_obs"] if was_reset else new_obs)[env].copy()
            assert (last[:-1] == obs[env, 1:]).all()
            flags = bool(terminateds[env]), bool(truncateds[env])
            goes_on += not current[env] and infos["lives"][env] < 5
            current[env].append((obs[env].copy(), actions[env], last, rewards[env], *flags))
            if done[env]:
                episodes.append(current[env])
                current[env] = []
        if done.any():
            replay.save(tmp_path / "replay")
            replay = load(tmp_path / "replay")
        obs, frames = new_obs, infos["episode_frame_number"]
    envs.close()
    assert len(episodes) >= 4
    assert (goes_on > 3) == (lives == "life_loss_info")
    assert_holds(replay, episodes + current)


def test_ales_vector_env_needs_its_infos_at_an_ending():
    envs = breakout(max_num_frames_per_episode=90)
    replay, obs = started(envs)
    replay = pickle.loads(pickle.dumps(replay))
    without_infos = SimpleNamespace(add=lambda *step: replay.add(*step[:-1]))
    with pytest.raises(ValueError, match=r"lost life.*Pass add the infos"):
        play(envs, without_infos, 30, obs)
    envs.close()


def test_ales_asynchronous_env_gives_steps_of_some_envs():
    envs = AtariVectorEnv(
        "breakout", 4, batch_size=2, img_height=21, img_width=21,
        max_num_frames_per_episode=330, life_loss_info=True,
    )  # fmt: skip
    replay, last, episodes = StepReplay.for_env(envs, 999, seed=0), {}, defaultdict(lambda: [[]])
    new_obs, infos = envs.reset(seed=0)
    rewards, terminateds, truncateds = np.zeros((3, 2), bool)
    for turn in range(300):
        ids, frames = infos["env_id"], infos["episode_frame_number"]
        if len(known := np.flatnonzero([env in last for env in ids])):
            obs, actions, earlier = map(np.array, zip(*map(last.get, ids[known]), strict=True))
            outcome = [values[known] for values in (rewards, new_obs, terminateds, truncateds)]
            of_known = {key: values[known] for key, values in infos.items()}
            replay.add(obs, actions, *outcome, of_known, env_ids=ids[known])
            for n, env in enumerate(ids[known]):
                reward, after, *flags = (values[n] for values in outcome)
                if frames[known[n]] > earlier[n]:
                    episodes[env][-1].append((obs[n], actions[n], after, reward, *flags))
                    episodes[env] += [[]] * any(flags)
        actions = np.array([turn % 4, 1])
        last |= dict(
            zip(ids, zip(new_obs.copy(), actions, frames.copy(), strict=True), strict=True)
        )
        new_obs, rewards, terminateds, truncateds, infos = envs.step(actions)
    envs.close()
    assert_holds(replay, [steps for log in episodes.values() for steps in log])


def test_a_parallel_env_whose_agents_die():
    env = knights_archers_zombies_v11.parallel_env(line_death=True, max_cycles=45)
    replay, rng, log = StepReplay.for_env(env, 999, seed=0), np.random.default_rng(0), []
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        while env.agents:
            actions = {agent: rng.choice([0, 1, 1, 1, 2, 4]) for agent in env.agents}
            new_obs, rewards, *rest = env.step(actions)
            replay.add(obs, actions, rewards, new_obs, *rest)
            values = obs, actions, rewards, new_obs, *rest[:2]
            log.append({agent: [each[agent] for each in values] for agent in actions})
            obs = new_obs
    assert len({len(rows) for rows in log}) > 2
    assert len(list(replay.iter_episodes())) == 3
    batch = held(replay)
    assert batch["alive"].tolist() == [[a in rows for a in env.possible_agents] for rows in log]
    names = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]
    for step, rows in enumerate(log):
        for agent, row in rows.items():
            slot = env.possible_agents.index(agent)
            np.testing.assert_equal([batch[name][step, slot] for name in names], row)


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
    with pytest.raises(ValueError, match="say how the envs reset"):
        StepReplay.for_env(cartpole(), 10, num_envs=2)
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
