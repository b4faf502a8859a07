"""Envs that do all that envs do, and log each agent's steps as they were meant."""

import collections

import numpy as np
from gymnasium import Env, spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

BOX = spaces.Box(-9, 9, (3,))
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(3), obs=BOX)
Row = collections.namedtuple("Row", "obs action reward terminated truncated")


class Uneven(MultiAgentEnv):
    """Agents die, join and wait. One array is reused for each agent's observations.

    `log` has each episode's rows by agent, with the first number of each observation.
    """

    def __init__(self, config):
        super().__init__()
        self.settings = collections.defaultdict(bool, config)
        self.agents = self.possible_agents = list("abcd")
        seen = MASKED if self.settings["masks"] else BOX
        self.observation_spaces = dict.fromkeys(self.agents, seen)
        self.action_spaces = dict.fromkeys(self.agents, config.get("actions", spaces.Discrete(3)))
        self.arrays = {agent: np.zeros(3, np.float32) for agent in self.agents}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng, self.log, self.paid = np.random.default_rng(seed), [], []
        self.log.append(collections.defaultdict(list))
        self.paid.append(0.0)
        count, self.left = self.rng.integers(1, 5), self.rng.integers(1, 9)
        self.alive, self.to_come = list("abcd"[:count]), list("abcd"[count:])
        self.dead, self.pending, self.seen = [], {}, {}
        self.asked = set(self.alive)
        return {a: self.observe(a) for a in self.alive}, {a: {"t": 0} for a in self.alive}

    def observe(self, agent):
        values = self.arrays[agent]
        values[:] = self.rng.normal(size=3)
        self.seen[agent] = float(values[0])
        if not self.settings["masks"]:
            return values
        return {"obs": values, "action_mask": np.int8(values >= np.median(values))}

    def step(self, actions):
        assert actions.keys() == self.asked
        chance, settings = self.rng.random, self.settings
        for agent, action in actions.items():
            assert self.action_spaces[agent].contains(action)
            self.pending[agent] = [self.seen[agent], np.ravel(action)[0].item(), 0.0]
        self.left -= 1
        dying = [agent for agent in self.alive if chance() < 0.2]
        living = [agent for agent in self.alive if agent not in dying]
        rewards = {a: float(self.rng.integers(-5, 6)) for a in self.alive if chance() < 0.8}
        for agent, reward in rewards.items():
            self.pending[agent][2] += reward
        if settings["late_rewards"]:
            rewards |= dict.fromkeys(self.dead, 7.0)
        self.paid[-1] += sum(rewards.values())
        joining = [self.to_come.pop()] if self.to_come and self.left and chance() < 0.3 else []
        shown = [a for a in living if not (self.left and settings["waits"] and chance() < 0.5)]
        for agent in dying + shown:
            cut_off = agent in living and not self.left
            self.log[-1][agent].append(Row(*self.pending.pop(agent), agent in dying, cut_off))
        self.alive, self.asked = living + joining, {*shown, *joining}
        self.dead += dying
        observed = shown + joining + [agent for agent in dying if chance() < 0.5]
        terminateds = dict.fromkeys(dying, True) | {"__all__": not self.alive}
        truncateds = {"__all__": not self.left}
        if not self.left and chance() < 0.5:  # As `all(flags.values())` would say it.
            truncateds = dict.fromkeys(living, True) | {"__all__": not dying}
        observations = {agent: self.observe(agent) for agent in observed}
        infos = {agent: {"t": int(self.left)} for agent in observed}
        return observations, rewards, terminateds, truncateds, infos


class Lone(Env):
    """One agent of the same kind."""

    def __init__(self, config):
        self.observation_space = MASKED if config.get("masks") else BOX
        self.action_space = config.get("actions", spaces.Discrete(3))
        self.metadata = {}  # Vector envs write their mode into it.
        self.values, self.info = np.zeros(3, np.float32), {}

    def observe(self):
        self.values[:] = self.np_random.normal(size=3)
        self.info["t"] = self.left
        if self.observation_space is BOX:
            return self.values
        return {"obs": self.values, "action_mask": np.int8(self.values >= np.median(self.values))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 9))
        return self.observe(), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.left -= 1
        reward, dies = float(np.sum(action) + self.left), self.np_random.random() < 0.1
        return self.observe(), reward, dies, not self.left, self.info
