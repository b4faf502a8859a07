"""Random multi-agent episodes, cut into random chunks, compared with a plain-Python model."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from ..helpers import assert_same
from .helpers import prioritized

MODULES = {0: "a", 1: "a", 2: "b", 3: "c"}


@dataclass
class Row:
    agent: int
    obs: int
    reward: float
    new_obs: int
    terminated: bool
    following: "Row | None" = None
    arrived: bool = False


class Game:
    """Agents join, skip turns and leave at random. Every observation is unique."""

    def __init__(self, rng, counter):
        self.rng, self.counter = rng, counter
        self.episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda a, _: MODULES[a])
        self.obs = {0: next(counter)}
        self.episode.add_env_reset(observations=dict(self.obs))
        self.to_act, self.gone, self.earned, self.last = {0}, set(), {0: 0.0}, {}

    def step(self):
        """Take an env step, and return the rows that it completes."""
        rng = self.rng
        over = rng.random() < 0.1
        alive = [agent for agent in self.obs if agent not in self.gone]
        leaving = {a for a in alive if over or (a and rng.random() < 0.1)}
        observing = [a for a in alive if a in leaving or rng.random() < 0.7]
        joining = [a for a in MODULES if a not in self.obs and not over and rng.random() < 0.3]
        obs = {agent: next(self.counter) for agent in observing + joining}
        rewards = {agent: float(rng.randrange(5)) for agent in alive}
        actions = {agent: self.obs[agent] for agent in self.to_act}
        ended = dict.fromkeys(leaving, True) | {"__all__": over}
        outputs = {agent: {"seen": action} for agent, action in actions.items()}
        self.episode.add_env_step(
            obs, actions, rewards, terminateds=ended, extra_model_outputs=outputs
        )
        rows = []
        for agent in alive:
            self.earned[agent] += rewards[agent]
            if agent in observing:
                row = Row(agent, self.obs[agent], self.earned[agent], obs[agent], agent in leaving)
                if agent in self.last:
                    self.last[agent].following = row
                self.last[agent] = row
                rows.append(row)
        self.obs |= obs
        self.earned |= dict.fromkeys(obs, 0.0)
        self.to_act, self.gone = set(obs) - leaving, self.gone | leaving
        return rows

    def take_chunk(self):
        done = self.episode
        if not done.is_done:
            self.episode = done.cut(self.rng.choice([1, 2]))
        return done.to_numpy() if self.rng.random() < 0.5 else done


def expected_transition(row, n_step):
    total, steps = row.reward, 1
    while steps < n_step and row.following and row.following.arrived:
        row = row.following
        total, steps = total + 0.5**steps * row.reward, steps + 1
    return row.new_obs, total, steps, row.terminated


@settings(max_examples=60)
@given(seed=st.integers(0, 10**6), capacity=st.integers(1, 40), synchronized=st.booleans())
def test_against_the_model(seed, capacity, synchronized):
    rng, counter = random.Random(seed), iter(range(1, 10**6))
    mode = "synchronized" if synchronized else "independent"
    buffer, twin = (prioritized(capacity, replay_mode=mode) for _ in "ab")
    games, steps = [Game(rng, counter) for _ in range(3)], []
    for _ in range(25):
        chunks = []
        for index in rng.choices(range(3), k=rng.randint(1, 3)):
            game = games[index]
            for _ in range(rng.randint(1, 4)):
                if not game.episode.is_done:
                    rows = game.step()
                    steps += [rows] if rows or not synchronized else []
                    for row in rows:
                        row.arrived = True
            if game.episode.is_done:
                games[index] = Game(rng, counter)
            chunks.append(game.take_chunk())
        buffer.add(chunks)
        twin.add(chunks)
        if rng.random() < 0.3:
            state, buffer = buffer.get_state(), prioritized(capacity, replay_mode=mode)
            buffer.set_state(state)
        if rng.random() < 0.1:
            capacity = rng.randint(1, capacity)
            steps = steps[-min(capacity, len(buffer)) :] if len(buffer) else []
            state = buffer.get_state()
            buffer, twin = (prioritized(capacity, replay_mode=mode) for _ in "ab")
            buffer.set_state(state)
            twin.set_state(state)
        check(buffer, twin, steps[-capacity:], rng.randint(1, 4))


def check(buffer, twin, steps, n_step):
    held = {row.obs: row for rows in steps for row in rows}
    assert len(buffer) == len(steps)
    for module in "abc":
        rows = sum(MODULES[row.agent] == module for row in held.values())
        assert buffer.get_num_timesteps(module) == rows
    episodes = buffer.sample(8, n_step=n_step, gamma=0.5)
    batch = twin.sample_batch(8, n_step=n_step, gamma=0.5)
    for module, columns in batch.policy_batches.items():
        own = [episode for episode in episodes if episode.module_id == module]
        for i, episode in enumerate(own):
            obs, new_obs = episode.get_observations()
            steps_taken = episode.get_extra_model_outputs("n_step", 0)
            found = (new_obs, episode.get_rewards(0), steps_taken, episode.is_terminated)
            assert found == expected_transition(held[obs], n_step)
            assert (episode.agent_id, episode.get_actions(0)) == (held[obs].agent, obs)
            names = ("obs", "new_obs", "rewards", "n_step", "terminateds", "weights")
            weight = episode.get_extra_model_outputs("weights", 0)
            assert tuple(columns[name][i] for name in names) == (obs, *found, weight)
        errors = np.sqrt(columns["obs"])
        buffer.update_priorities(errors, module)
        twin.update_priorities({module: (columns["batch_indexes"], errors)})
        assert_same(buffer.priorities(module), twin.priorities(module))
        if buffer._backend.options["replay_mode"] != "synchronized":
            assert np.isin(errors, buffer.priorities(module)).all()
    assert buffer.get_state() == twin.get_state()


@pytest.mark.parametrize("later_chunk", [False, True])
def test_rows_of_an_agent_that_ends_unobserved_belong_to_their_env_steps(later_chunk):
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: agent)
    episode.add_env_reset(observations={"a": 0})
    for t in range(1, 4):
        episode.add_env_step({"a": t}, {"a": 0}, {"a": 0})
    episode = episode.cut(1) if later_chunk else episode
    episode.add_env_step({"a": 4, "b": 14}, {"a": 0}, {"a": 0})
    episode.add_env_step({"a": 5, "b": 15}, {"a": 0, "b": 0}, {"a": 0, "b": 0})
    episode.add_env_step({"a": 6}, {"a": 0, "b": 0}, {"a": 0, "b": 0}, terminateds={"b": True})
    episode.add_env_step({"a": 7}, {"a": 0}, {"a": 0})
    buffer = prioritized(replay_mode="synchronized")
    buffer.add(episode)
    batch = buffer.sample_batch(200)
    step_of = dict(zip(batch["a"]["batch_indexes"], batch["a"]["obs"], strict=True))
    pairs = zip(batch["b"]["batch_indexes"], batch["b"]["obs"], strict=True)
    assert {(step_of[step], obs) for step, obs in pairs} == {(4, 14), (5, 15)}
