"""Scripted team episodes, and the joint samples that follow from them, worked out plainly."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

AGENTS = ["a", "b", ("c", 1)]
COLUMNS = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]
_numbers = itertools.count(1)


@dataclass(eq=False)
class Step:
    """One env step. `rows` has each acting agent's values, in the order of `COLUMNS`."""

    episode: list = field(repr=False)
    t: int
    rows: dict
    joining: dict
    state: np.ndarray
    new_state: np.ndarray
    id: int | None = None

    @property
    def is_last(self):
        return self is self.episode[-1]


def episode_of(lives, truncated=False):
    """`lives` has each agent's (first step, end). Observations are unique."""
    base, length, steps = 100 * next(_numbers), max(end for _, end in lives.values()), []

    def seen(agent, t):
        return np.array([base + t, AGENTS.index(agent) + 1], np.float32)

    for t in range(length):
        cut, rows = truncated and t == length - 1, {}
        for agent, (first, end) in lives.items():
            if first <= t < end:
                values = (
                    seen(agent, t),
                    t % 3 + 1,
                    t + AGENTS.index(agent) + 1.0,
                    seen(agent, t + 1),
                )
                rows[agent] = (*values, t == end - 1 and not cut, cut)
        joining = {agent: seen(agent, t + 1) for agent, life in lives.items() if life[0] == t + 1}
        states = (np.full(3, -base - n, np.float32) for n in (t, t + 1))
        steps.append(Step(steps, t, rows, joining, *states))
    return steps


def random_episode(rng, overlap):
    """A team that shrinks and grows. Without `overlap`, all may die as another one joins."""
    lives, end = {}, 0
    for place in rng.permutation(3)[: rng.integers(1, 4)]:
        first = rng.integers(0, end + (not overlap)) if end else 0
        lives[AGENTS[place]] = first, first + rng.integers(1, 6)
        end = max(end, lives[AGENTS[place]][1])
    return episode_of(lives, rng.random() < 0.5)


def steps_without_end(rng, overlap):
    while True:
        yield from random_episode(rng, overlap)


def add_dicts(replay, step):
    obs, actions, rewards, new_obs, *flags = (
        {agent: row[n] for agent, row in step.rows.items()} for n in range(6)
    )
    states = {"state": step.state, "new_state": step.new_state}
    replay.add(obs, actions, rewards, new_obs | step.joining, *flags, **states)


def add_arrays(replay, steps, dress=np.asarray):
    """One step of several envs, with an agent axis."""
    idle = np.full(2, 7, np.float32), 0, 0.0, np.full(2, 8, np.float32), False, False
    obs, actions, rewards, new_obs, *flags = (
        np.array([[s.rows.get(a, idle)[n] for a in AGENTS] for s in steps]) for n in range(6)
    )
    alive = [[agent in step.rows for agent in AGENTS] for step in steps]
    states = {name: np.array([getattr(s, name) for s in steps]) for name in ("state", "new_state")}
    replay.add(dress(obs), actions, rewards, dress(new_obs), *flags, alive=alive, **states)


def added(steps):
    return [step for step in steps if step.id is not None]


def assert_transitions(batch, log, agents, n_step, gamma):
    """`log` has the steps that were added, by id."""
    assert batch["agents"] == agents
    for entry, step in enumerate(log[i] for i in batch["batch_indexes"]):
        ahead, longest = added(step.episode[step.t : step.t + n_step]), 1
        for slot, agent in enumerate(agents):
            found = [batch[name][entry, slot].tolist() for name in [*COLUMNS, "n_step", "alive"]]
            if agent not in step.rows:
                assert not any(map(np.any, found))
                continue
            rows = [each.rows[agent] for each in ahead if agent in each.rows]
            reward, longest = (
                sum(gamma**k * r[2] for k, r in enumerate(rows)),
                max(longest, len(rows)),
            )
            expected = [*rows[0][:2], reward, *rows[-1][3:], len(rows), True]
            assert found == [np.asarray(value).tolist() for value in expected]
        if "state" in batch:
            assert (batch["state"][entry] == step.state).all()
            assert (batch["new_state"][entry] == ahead[longest - 1].new_state).all()


def assert_sequences(batch, log, head, agents, length, burn_in=0, padded=False):
    """Returns each entry's steps that get a loss. The batch must have a state.

    With `padded` it is a part of a sample, whose longest episode may be in the other part.
    """
    assert batch["agents"] == agents
    width, losses = batch["loss_mask"].shape[1], []
    assert length is None or width == burn_in + length
    for entry, drawn in enumerate(log[i] for i in batch["batch_indexes"]):
        held = [step for step in added(drawn.episode) if step.id >= head]
        (start,) = (n for n, s in enumerate(held) if (s.state == batch["state"][entry, 0]).all())
        with_loss = np.flatnonzero(batch["loss_mask"][entry])
        skipped, steps = with_loss[0], held[start : start + with_loss[-1] + 1]
        assert with_loss.tolist() == list(range(skipped, len(steps)))
        assert drawn in steps[skipped:]
        if length is None:
            assert (steps, skipped, drawn.t) == (drawn.episode, 0, 0)
        else:
            assert skipped == burn_in or (skipped < burn_in and start == 0)
            cropped = start + skipped == 0 or steps[-1] is held[-1]
            assert len(with_loss) == length or (len(with_loss) < length and cropped)
        _assert_window(batch, entry, steps, held[start + len(steps) :][:1], agents)
        losses.append(steps[skipped:])
    assert length or padded or width == max(map(len, losses))
    return losses


def _assert_window(batch, entry, steps, following, agents):
    names = ["obs", "state", "actions", "rewards", "terminateds", "truncateds", "alive"]
    expected = {name: np.zeros_like(batch[name][entry]) for name in names}
    for t, step in enumerate(steps + following):
        expected["state"][t] = step.state
        for agent in step.rows.keys() & set(agents):
            slot, row = agents.index(agent), dict(zip(COLUMNS, step.rows[agent], strict=True))
            expected["obs"][t, slot] = row["obs"]
            if t < len(steps):
                expected["obs"][t + 1, slot], expected["alive"][t, slot] = row["new_obs"], True
                for name in names[2:6]:
                    expected[name][t, slot] = row[name]
    expected["state"][len(steps)] = steps[-1].new_state
    for name in names:
        assert (batch[name][entry] == expected[name]).all(), name


def whole_episodes(log, head):
    """The ids of the first steps of the finished episodes that are wholly held."""
    return [s.id for s in log[head:] if s.t == 0 and s.episode[-1].id is not None]


def plain(batch):
    """`batch` with a Dict observation replaced by its only member."""
    dicts = [name for name in ("obs", "new_obs") if isinstance(batch.get(name), dict)]
    assert all(batch[name].keys() == {"obs"} for name in dicts)
    return batch | {name: batch[name]["obs"] for name in dicts}


def assert_all_samples(buffer, log, head, rng):
    agents = [AGENTS[n] for n in rng.permutation(3)]
    n_step, length, burn_in = rng.integers([1, 1, 0], [5, 5, 3]).tolist()
    batch = plain(buffer.sample_joint(12, n_step, 0.5, agents=agents))
    assert batch["batch_indexes"].min() >= head
    assert_transitions(batch, log, agents, n_step, 0.5)
    batch = plain(buffer.sample_sequences(8, length, burn_in, agents=agents))
    assert_sequences(batch, log, head, agents, length, burn_in)
    if whole := whole_episodes(log, head):
        assert_sequences(plain(buffer.sample_sequences(4, agents=agents)), log, head, agents, None)
        assert sorted(set(buffer.sample_sequences(300, agents=agents)["batch_indexes"])) == whole


def chunks_of(steps, cuts, state_in, dress=np.asarray):
    """RLlib's chunks of an episode, each with its steps. A chunk ends where `cuts` says so."""

    def given(observations, state):
        observations = {agent: dress(obs) for agent, obs in observations.items()}
        if state_in == "obs":
            return {a: {"obs": obs, "state": state} for a, obs in observations.items()}, None
        return observations, {agent: {"state": state, "n": 1} for agent in observations}

    episode = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: f"m{agent == 'a':d}")
    obs, infos = given({agent: row[0] for agent, row in steps[0].rows.items()}, steps[0].state)
    episode.add_env_reset(observations=obs, infos=infos)
    pending = []
    for step in steps:
        _, actions, rewards, new_obs, *flags = (
            {agent: row[n] for agent, row in step.rows.items()} for n in range(6)
        )
        obs, infos = given(new_obs | step.joining, step.new_state)
        terminateds, truncateds = (f | {"__all__": step.is_last and all(f.values())} for f in flags)
        episode.add_env_step(
            obs, actions, rewards, infos, terminateds=terminateds, truncateds=truncateds
        )
        pending.append(step)
        if step.is_last or cuts():
            following = None if step.is_last else episode.cut(len_lookback_buffer=1)
            yield episode, pending
            episode, pending = following, []
