"""Rows belong to the env steps that the env's own log gives, whatever the observations are."""

import itertools
import pickle
import random
from collections import defaultdict
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_mabuffers import load

from .helpers import prioritized

MODULES = {0: "a", 1: "a", 2: "b", 3: "c", 4: "c"}


@dataclass(frozen=True)
class Row:
    action: int
    """Unique, so that it tells which row a sample holds."""
    agent: int
    t: int
    obs: int
    reward: float
    new_obs: int
    terminated: bool


class Env:
    """Agents join, die, sit out or take turns. It fills an episode as an env runner would."""

    def __init__(self, rng, actions):
        self.rng, self.actions = rng, actions
        self.distinct = rng.choice([1, 2, 10**6])
        self.takes_turns = rng.random() < 0.3
        self.episode = MultiAgentEpisode(agent_module_ids=dict(MODULES))
        self.episode.agent_to_module_mapping_fn = module_of
        first = [0] if self.takes_turns else rng.sample(list(MODULES), rng.randint(1, 3))
        self.obs = {agent: rng.randrange(self.distinct) for agent in first}
        self.episode.add_env_reset(observations=dict(self.obs))
        self.to_act, self.gone, self.acted = first, set(), {}
        self.earned, self.t = defaultdict(float), defaultdict(int)
        self.seen_in_chunk = defaultdict(list, {agent: [0] for agent in first})

    def step(self):
        """Take an env step, and return the rows that it completes."""
        rng, over = self.rng, self.rng.random() < 0.1
        alive = [agent for agent in self.obs if agent not in self.gone]
        leaving = [a for a in alive if over or (a != alive[0] and rng.random() < 0.15)]
        outside = [] if over else [a for a in MODULES if a not in self.obs]
        staying = [agent for agent in alive if agent not in leaving]
        if self.takes_turns:
            observed = [] if over else [rng.choice(staying + outside)]
        else:
            observed = [a for a in staying + outside if rng.random() < (0.6 if a in alive else 0.3)]
        observed += [a for a in leaving if not self.may_end_unobserved(a) or rng.random() < 0.5]
        obs = {agent: rng.randrange(self.distinct) for agent in observed}
        rewards = {agent: float(rng.randrange(5)) for agent in alive}
        actions = {agent: next(self.actions) for agent in self.to_act}
        self.episode.add_env_step(
            obs,
            actions,
            rewards,
            terminateds=dict.fromkeys(leaving, True) | {"__all__": over},
            extra_model_outputs={agent: {"logp": 0.0} for agent in actions},
        )
        self.acted |= actions
        rows = set()
        for a in alive:
            self.earned[a] += rewards[a]
            if a in obs or a in leaving:
                seen = self.obs[a], self.earned.pop(a), obs.get(a, self.obs[a])
                rows.add(Row(self.acted[a], a, self.t[a], *seen, a in leaving))
                self.t[a] += 1
        for agent in obs:
            self.seen_in_chunk[agent].append(len(self.episode))
        self.obs |= obs
        self.gone.update(leaving)
        self.to_act = [agent for agent in obs if agent not in leaving]
        return rows

    def may_end_unobserved(self, agent):
        """False in the two cases that the docs name, where RLlib's record cannot show it."""
        seen, episode = self.seen_in_chunk[agent], self.episode
        joined_and_stepped_at_once = seen[:2] == [1, 2] and len(seen) == self.t[agent] + 1
        lookback_covers_all = episode.env_t_started == episode.env_t_to_agent_t[agent].lookback - 1
        return bool(seen) and not (joined_and_stepped_at_once and lookback_covers_all)

    def take_chunk(self):
        chunk = self.episode
        if not chunk.is_done:
            self.episode = chunk.cut(self.rng.choice([1, self.rng.randint(1, 10)]))
            self.seen_in_chunk.clear()
        if self.rng.random() < 0.5:
            MultiAgentEnvRunner._prune_zero_len_sa_episodes(chunk)
        chunk = chunk.to_numpy() if self.rng.random() < 0.5 else chunk
        return pickle.loads(pickle.dumps(chunk))


def module_of(agent, _episode):
    return MODULES[agent]


@settings(max_examples=100)
@given(seed=st.integers(0, 10**6), capacity=st.integers(1, 30), synchronized=st.booleans())
def test_every_row_is_drawn_with_the_rest_of_its_env_step(
    seed, capacity, synchronized, tmp_path_factory
):
    rng, actions = random.Random(seed), itertools.count()
    path = tmp_path_factory.getbasetemp() / "env_steps.zip"
    buffer = prioritized(capacity, replay_mode="synchronized" if synchronized else "independent")
    envs, log, numbers = [Env(rng, actions) for _ in range(2)], [], {}
    for _ in range(12):
        chunks = []
        for index in rng.choices(range(2), k=rng.randint(1, 3)):
            env = envs[index]
            for _ in range(rng.choice([0, 1, 2, 3, 8])):
                if not env.episode.is_done:
                    rows = env.step()
                    log += [rows] if rows or not synchronized else []
                    numbers |= dict.fromkeys(rows, env)
            if env.episode.is_done:
                envs[index] = Env(rng, actions)
            chunks.append(env.take_chunk())
        buffer.add(chunks)
        if rng.random() < 0.1:
            buffer.save(path)
            buffer = load(path)
        check(buffer, log, capacity, synchronized, numbers)


def check(buffer, log, capacity, synchronized, env_of):
    held = [rows for rows in log[-capacity:] if rows]
    for module in "abc":
        rows = sum(MODULES[row.agent] == module for step in held for row in step)
        assert buffer.get_num_timesteps(module) == rows
    drawn = defaultdict(set)
    for e in buffer.sample(20, replay_mode="synchronized"):
        (obs, new_obs), (action,), (reward,) = e.observations, e.actions, e.rewards
        row = Row(action, e.agent_id, e.t_started, obs, reward, new_obs, e.is_terminated)
        drawn[e.multi_agent_episode_id].add(row)
    assert len(drawn) == (20 if held else 0)
    assert all(rows in held for rows in drawn.values())

    names = ("actions", "agent_id", "t", "obs", "rewards", "new_obs", "terminateds")
    found, envs = set(), {}
    for batch in buffer.sample_batch(1500, include_ids=True).policy_batches.values():
        columns = (batch[name].tolist() for name in ("batch_indexes", "eps_id", *names))
        for step, episode, *fields in set(zip(*columns, strict=True)):
            found.add(row := Row(*fields))
            assert envs.setdefault(episode, env_of[row]) is env_of[row]
            assert not synchronized or row in log[step]
    assert found == set().union(*held)


def played(steps, cut_after=None, lookback=1):
    """Chunks of an episode. A step lists who is observed, and who ends; all observations are 0.

    An agent's action is the env step in which it gets its next observation or ends.
    """
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: agent)
    episode.add_env_reset(observations=dict.fromkeys(steps[0], 0))
    chunks = []
    for t, step in enumerate(steps[1:], 1):
        if t - 1 == cut_after:
            chunks, episode = [episode], episode.cut(lookback)
        observed, _, ending = step.partition("/")
        actions = {
            agent: next((u for u in range(t, len(steps)) if agent in steps[u]), -1)
            for agent in episode.get_agents_to_act()
        }
        ended = dict.fromkeys(ending, True)
        episode.add_env_step(
            dict.fromkeys(observed, 0), actions, dict.fromkeys(actions, 0), terminateds=ended
        )
    return [*chunks, episode]


@pytest.mark.parametrize(
    ("steps", "cut_after", "lookback", "expected"),
    [
        (["ab", "ab", "ab", "ab", "ab", "a", "ab/ab"], None, 1, [1, 2, 3, 4, 6]),
        (["ab", "ab", "ab", "ab", "ab", "a/b", "a/a"], None, 1, [1, 2, 3, 4, 5]),
        (["a", "a", "ab", "ab", "a", "a"], 1, 10, [3]),
        (["a", "a", "ab", "ab/b", "a", "a"], 1, 10, [3]),
        # RLlib's records of b are the same in these two.
        (["a", "b", "a", "b", "a/ab"], 0, 1, [3, 4]),
        (["ab", "a", "ab", "a", "ab/ab"], 0, 1, [2, 4]),
    ],
)
def test_equal_observations_say_nothing_about_env_steps(steps, cut_after, lookback, expected):
    buffer = prioritized(replay_mode="synchronized")
    buffer.add(played(steps, cut_after, lookback))
    drawn = defaultdict(dict)
    for episode in buffer.sample(200):
        drawn[episode.multi_agent_episode_id][episode.agent_id] = episode.get_actions(0)
    assert {step["b"] for step in drawn.values() if "b" in step} == set(expected)
    for step in drawn.values():
        assert len(set(step.values())) == 1
        assert ("a" in step) == ("a" in steps[max(step.values())] and max(step.values()) > 0)


def test_an_episode_from_the_constructor_in_which_an_agent_dies():
    episode = MultiAgentEpisode(
        observations=[{"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 2}, {"a": 3}],
        actions=[{"a": 0, "b": 0}, {"a": 0}, {"a": 0}],
        rewards=[{"a": 0, "b": 0}, {"a": 0}, {"a": 0}],
        len_lookback_buffer=0,
        agent_to_module_mapping_fn=lambda agent, _: agent,
    )
    buffer = prioritized(replay_mode="synchronized")
    buffer.add(episode)
    assert set(buffer.sample_batch(50)["b"]["batch_indexes"]) == {0}
