"""PettingZoo's envs and Gymnasium's envs of Tuples go straight into `environment`."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo import ParallelEnv
from pettingzoo.classic import rps_v2, tictactoe_v3
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_mabuffers import ApexDQNConfig, DQNConfig, QMIXConfig, SACConfig

from ..algorithms.helpers import Counting, brief, trained
from ..batches.helpers import P
from .helpers import PATHS, SMALL, filled, runner_of

pytestmark = pytest.mark.usefixtures("ray_running")


def small(kind, env, **env_config):
    return brief(kind(), env).environment(env_config=env_config).rl_module(model_config=SMALL)


class Tuples(gym.Env):
    """Two agents for `length` steps, of which the second ends sooner if the flags are lists."""

    observation_space = spaces.Tuple([spaces.Box(0, 9, (1,))] * 2)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 2)

    def __init__(self, config=None, length=3, shared=False):
        self.length, self.shared = length, shared

    def observe(self):
        self.masks = np.eye(3)[[self.t % 3, 2]]
        return (np.float32([self.t]), np.float32([9])), {"action_mask": self.masks}

    def state(self):
        return np.float32([self.t, -self.t])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, actions):
        assert self.masks[0, actions[0]]
        self.t += 1
        obs, info = self.observe()
        if self.shared:
            return obs, 6.0, False, self.t == self.length, info
        return obs, [1.0, 2.0 * (self.t == 1)], [self.t == self.length, True], False, info


gym.register("Tuples-v0", Tuples)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("shared", [False, True])
def test_an_env_of_tuples_with_masks_and_a_state(path, shared):
    runner = runner_of(small(QMIXConfig, f"{__name__}:Tuples-v0", length=4, shared=shared), path)
    first, second = next(filled(runner, 4, path).iter_episodes()).agent_episodes.values()
    assert (first.agent_id, second.agent_id, second.module_id) == ("agent_0", "agent_1", P)
    assert list(first.actions) == [0, 1, 2, 0]
    assert [obs["state"].tolist() for obs in first.observations] == [[t, -t] for t in range(5)]
    rewards = ([3] * 4, [3] * 4) if shared else ([1] * 4, [2])
    assert (list(first.rewards), list(second.rewards)) == rewards
    assert (first.is_truncated, second.is_truncated) == (shared, shared)


def test_qmix_mixes_pettingzoos_state_and_resumes(tmp_path):
    config = small(QMIXConfig, simple_spread_v4.parallel_env, N=2, max_cycles=5)
    with trained(config) as (algo, result):
        assert result["env_runners"]["episode_len_mean"] == 5
        assert algo.local_replay_buffer.sample_joint(4)["state"].shape == (4, 24)
        algo.save_to_path(tmp_path)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    assert restored.train()["num_env_steps_sampled_lifetime"] == 60
    restored.stop()


def test_independent_agents_do_not_see_the_state_but_a_buffer_may_keep_it():
    config = small(DQNConfig, simple_spread_v4.parallel_env)
    config.training(replay_buffer_config={"state_key": "state", "replay_mode": "synchronized"})
    with trained(config) as (algo, _):
        assert algo.get_module().observation_space.shape == (18,)
        joint = algo.local_replay_buffer.sample_joint(4)
    np.testing.assert_array_equal(joint["state"], joint["obs"].reshape(4, -1))


def test_agents_with_equal_spaces_share_a_module():
    config = small(SACConfig, simple_adversary_v3.parallel_env, continuous_actions=True)
    with trained(config) as (algo, result):
        rows = {m: algo.local_replay_buffer.get_num_timesteps(m) for m in algo.config.policies}
        assert rows == {P: 30, "policy_1": 60}
        assert {P, "policy_1"} <= result["learners"].keys()
        other = algo.config.copy(copy_frozen=False).environment("Pendulum-v1")
    other.env_config.clear()
    assert not other.for_its_env().is_multi_agent
    assert not config.is_multi_agent


@pytest.mark.parametrize("path", PATHS)
def test_a_game_of_turns_has_each_players_outcome(path):
    runner = runner_of(small(DQNConfig, tictactoe_v3.env), path)
    games = [game for game in filled(runner, 60, path).iter_episodes() if game.is_done]
    assert len(games) >= 5
    for game in games:
        one, two = game.agent_episodes.values()
        assert one.get_return() == -two.get_return() in (-1, 0, 1)
        assert (one.is_terminated, two.is_terminated) == (True, True)
        assert len(one) + len(two) == one.observations[-1]["observation"].sum()


class Dying(ParallelEnv):
    """One agent dies in the first step, and the other meets the time limit. Masks are in infos."""

    possible_agents, metadata = ("a", "b"), {}

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a", "b"], 0
        return {"a": 0, "b": 0}, {agent: {"action_mask": [0, 1, 0]} for agent in "ab"}

    def step(self, actions):
        assert actions == dict.fromkeys(self.agents, 1)
        self.t += 1
        obs, rewards = dict.fromkeys(actions, self.t), dict.fromkeys(actions, 1)
        flags = {a: a == "b" for a in actions}, dict.fromkeys(actions, self.t == 3)
        self.agents = ["a"] * (self.t < 3)
        return obs, rewards, *flags, {a: {"action_mask": [0, 1, 0]} for a in self.agents}


@pytest.mark.parametrize("kind", [DQNConfig, SACConfig, QMIXConfig])
def test_a_pettingzoo_class_with_deaths_and_masks_in_its_infos(kind):
    with trained(small(kind, Dying)) as (_, result):
        assert result["env_runners"]["agent_episode_returns_mean"] == {"a": 3, "b": 1}


@pytest.mark.slow
def test_apex_takes_a_function_on_remote_runners():
    config = small(ApexDQNConfig, simple_spread_v4.parallel_env, max_cycles=5)
    config.env_runners(num_env_runners=1).resources(resource_timeout_s=120)
    with trained(config.training(optimizer={"num_replay_buffer_shards": 1})) as (_, result):
        assert result["env_runners"]["episode_len_mean"] == 5


def test_an_attribute_called_state_is_no_state():
    with trained(small(QMIXConfig, rps_v2.parallel_env)) as (algo, _):
        assert "state" not in algo.local_replay_buffer.sample_joint(1)


def test_a_seed_holds_for_an_env_whose_episodes_depend_on_earlier_ones():
    class Remembers(Tuples):
        def reset(self, **kwargs):
            found = super().reset(**kwargs)
            firsts.append(self.np_random.random())
            return found

    firsts = []
    config = small(DQNConfig, lambda: Remembers())
    assert len({runner_of(config) and firsts[-1] for _ in range(2)}) == 1


def test_a_registered_env_with_modules_of_the_users():
    tune.register_env("rps", lambda config: rps_v2.env(max_cycles=config["rounds"]))
    config = small(DQNConfig, "rps", rounds=2)
    config.multi_agent(policies={"player_0", "player_1"}, policy_mapping_fn=lambda agent, *_: agent)
    with trained(config) as (_, result):
        assert result["env_runners"]["agent_steps"] == {"player_0": 2, "player_1": 2}


@pytest.mark.parametrize("env", [Counting, functools.partial(gym.make, "CartPole-v1")])
def test_other_envs_need_no_multi_agent_call(env):
    with trained(small(DQNConfig, env)) as (algo, _):
        assert algo.local_replay_buffer.get_num_timesteps(P) == (60 if env is Counting else 30)


@pytest.mark.parametrize(
    ("kind", "env", "message"),
    [
        (DQNConfig, lambda config: rps_v2.env(), "gets env_config as keywords, but missing"),
        (DQNConfig, lambda: None, "gave None, which is no env"),
        (DQNConfig, rps_v2.env(), "a function that makes the env"),
        (DQNConfig, rps_v2, "a function that makes the env"),
        (DQNConfig, Tuples, "give its Gymnasium id or a function"),
        (DQNConfig, ParallelEnv, "must name all its agents in possible_agents"),
        (QMIXConfig, tictactoe_v3.env, "use the env's parallel_env"),
        (QMIXConfig, "CartPole-v1", "QMIX needs an env with several agents"),
    ],
)
def test_what_cannot_work_is_refused(kind, env, message):
    with pytest.raises(ValueError, match=message):
        small(kind, env).build_algo()
