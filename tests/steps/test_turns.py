"""After `add_turn`, a transition goes from an agent's turn to its own next one."""

import pickle
from collections import defaultdict

import numpy as np
import pytest
from pettingzoo.classic import connect_four_v3, rps_v2
from scipy import stats

from rllib_mabuffers import StepReplay, load
from rllib_mabuffers.core import nests

from .helpers import held

pytestmark = pytest.mark.filterwarnings("error::UserWarning:rllib_mabuffers")
AGENTS = ["a", "b", ("c", 1)]


class Log:
    """Passes turns on to a buffer, and works out its transitions plainly."""

    def __init__(self, replay, agents):
        self.replay, self._agents = replay, agents
        self._lives, self._steps = defaultdict(list), []

    def add_turn(self, agent, obs, reward, terminated, truncated, action, **columns):
        self.replay.add_turn(agent, obs, reward, terminated, truncated, action, **columns)
        life = self._lives[agent]
        life.append({"obs": obs, "actions": action, "reward": reward, **columns})
        life[-1] |= {"terminateds": terminated, "truncateds": truncated}
        if len(life) > 1:
            self._steps.append((agent, life, len(life) - 2))
        if action is None:
            del self._lives[agent]

    def mark_reset(self):
        self.replay.mark_reset()
        self._lives.clear()

    def check(self, n_step, agents=None, columns=()):
        ids = range(len(self._steps))[-self.replay.capacity :]
        ids = [i for i in ids if agents is None or self._steps[i][0] in agents]
        if not ids:
            with pytest.raises(ValueError, match=r"empty|no step of"):
                self.replay.sample(1, agents=agents)
            return
        batch = held(self.replay, n_step, 0.5, agents=agents)
        assert batch.pop("batch_indexes").tolist() == ids
        del batch["weights"]
        for entry, (agent, life, t) in enumerate(self._steps[i] for i in ids):
            turn, *later = life[t : t + n_step + 1]
            expected = {name: turn[name] for name in ("obs", "actions", *columns)}
            expected |= {f"new_{name}": later[-1].get(name, 0) for name in ("obs", *columns)}
            expected |= {name: later[-1][name] for name in ("terminateds", "truncateds")}
            expected["rewards"] = sum(0.5**k * each["reward"] for k, each in enumerate(later))
            expected |= {"n_step": len(later), "agent": self._agents.index(agent)}
            np.testing.assert_equal(nests.select(batch, entry), expected)


def test_connect_four():
    env, rng = connect_four_v3.env(), np.random.default_rng(0)
    log = Log(StepReplay.for_env(env, 150, seed=0), env.possible_agents)
    for seed in range(10):
        env.reset(seed=seed)
        for agent in env.agent_iter():
            obs, reward, terminated, truncated, _ = env.last()
            mask = obs["action_mask"]
            action = None if terminated or truncated else rng.choice(mask.nonzero()[0])
            log.add_turn(agent, obs, reward, terminated, truncated, action, mask=mask)
            env.step(action)
    assert len(log.replay) == 150
    assert set(held(log.replay)["rewards"]) == {-1, 0, 1}
    for n_step, agents in [(1, None), (3, None), (2, ["player_1"])]:
        log.check(n_step, agents, ["mask"])


def game(rng):
    """Turns in any order. Agents join late, move twice, and end alone, even before they act."""
    playing = list(AGENTS)
    while playing:
        agent = playing[rng.integers(len(playing))]
        flags = (rng.random(2) < 0.1).tolist()
        action = None if any(flags) else rng.integers(5)
        # One agent's observations are narrower, so that it has a group of its own.
        obs = rng.integers(99, size=2).astype(np.float32 if agent == "b" else np.float64)
        columns = {"state": rng.random(), "log_prob": None if any(flags) else rng.random()}
        yield (agent, obs, rng.integers(9), *flags, action), {n: v for n, v in columns.items() if v}
        if any(flags):
            playing.remove(agent)


def played(replay, rng, games=8):
    for _ in range(games):
        for turn, columns in game(rng):
            replay.add_turn(*turn, **columns)
    return replay


@pytest.mark.parametrize("seed", range(8))
def test_uneven_games_through_eviction_resets_save_and_load(seed, tmp_path):
    rng = np.random.default_rng(seed)
    log = Log(StepReplay([2, 25][seed > 1], agents=AGENTS, alpha=seed % 2, seed=seed), AGENTS)
    for _ in range(8):
        for turn, columns in game(rng):
            log.add_turn(*turn, **columns)
            if rng.random() < 0.1:
                log.replay.save(tmp_path / "replay")
                log.replay = pickle.loads(pickle.dumps(load(tmp_path / "replay")))
            if rng.random() < 0.1:
                agents = [None, ["a"], ["b", ("c", 1)]][rng.integers(3)]
                log.check(int(rng.integers(1, 4)), agents, ["state", "log_prob"])
            if rng.random() < 0.02:
                log.mark_reset()
                break


def rows_of(replay):
    batch = held(replay, 3)
    del batch["batch_indexes"]
    return sorted(zip(*(batch[name].tolist() for name in sorted(batch)), strict=True))


@pytest.mark.parametrize("form", ["export", "to_pandas", "iter_episodes"])
def test_turns_go_out_and_come_back(form, tmp_path):
    replay = played(StepReplay(60, agents=AGENTS, seed=0), np.random.default_rng(0))
    source = tmp_path / "turns.parquet"
    source = replay.export(source) or source if form == "export" else getattr(replay, form)()
    again = StepReplay(99, agents=AGENTS, seed=0)
    again.add_turn("a", [0.0, 0.0], 0, True, False, None)
    again.add_dataset(source)
    assert rows_of(again) == rows_of(replay)


def test_each_episode_has_its_agents_steps_in_order():
    replay, rng = StepReplay(999, agents=AGENTS, seed=0), np.random.default_rng(1)
    for _ in range(5):
        for agent in AGENTS:
            replay.add_turn(agent, np.zeros(2), 0, False, False, 0, state=1.0, log_prob=1.0)
        played(replay, rng, 1)
    episodes, batch = list(replay.iter_episodes()), held(replay)
    assert len(episodes) == 5
    for name in ("obs", "agent", "rewards", "new_state"):
        assert (np.concatenate([episode[name] for episode in episodes]) == batch[name]).all()
    of_one = [episode["obs"] for episode in replay.iter_episodes(agents=["b"])]
    assert (np.concatenate(of_one) == batch["obs"][batch["agent"] == 1]).all()


def test_draws_follow_the_priorities_among_the_agents_asked_for():
    replay = StepReplay(99, agents=["a", "b"], alpha=1, beta=1, eps=0, seed=0)
    for t in range(10):
        replay.add_turn("ab"[t % 2], t, 0, False, False, 0, weight=t + 1)
    replay.update_priorities([7], [20])
    assert replay.priorities().tolist() == [1, 2, 3, 4, 5, 6, 7, 20]
    batch = replay.sample(8000, agents=["b"])
    assert (batch["obs"] == batch["batch_indexes"]).all()
    np.testing.assert_allclose(batch["weights"], 1 / replay.priorities()[batch["obs"]])
    counts = np.bincount(batch["obs"])
    assert counts[::2].sum() == 0
    assert stats.chisquare(counts[1::2], np.array([2, 4, 6, 20]) * 250).pvalue > 1e-3
    assert replay.sample(0)["obs"].shape == (0,)


def test_demonstrations_give_their_share_even_where_agents_share_an_env_step():
    shown = {"obs": np.arange(4.0), "new_obs": np.arange(4.0) + 2, "agent_id": list("abab")}
    shown |= {"actions": np.zeros(4, int), "rewards": np.ones(4), "t": [0, 0, 1, 1]}
    shown["eps_id"] = [0] * 4
    replay = StepReplay(9, agents=["a", "b"], alpha=1, seed=0, demonstrations=shown)
    for t in (10.0, 11.0):
        replay.add_turn("a", t, 0, False, False, 0)
    batch = replay.sample(400, agents=["a"])
    assert (batch["is_demonstration"] == (batch["obs"] < 10)).all()
    assert (batch["is_demonstration"].sum(), set(batch["obs"])) == (100, {0, 2, 10})
    assert set(replay.sample(40, agents=["b"])["obs"]) == {1, 3}
    batch = replay.sample(400)
    assert {len(values) for values in batch.values()} == {400}
    replay.update_priorities(batch["batch_indexes"], batch["obs"])


def test_the_states_of_demonstrated_turns_are_kept_or_refused(tmp_path):
    env, path = rps_v2.env(max_cycles=3), tmp_path / "turns.parquet"
    replay = StepReplay.for_env(env, 9)
    env.reset()
    for k, agent in enumerate(env.agent_iter()):
        obs, reward, terminated, truncated, _ = env.last()
        action = None if truncated else 0
        replay.add_turn(agent, obs, reward, terminated, truncated, action, state=[k])
        env.step(action)
    replay.export(path), replay.save(tmp_path / "turns.zip")
    shown = StepReplay.for_env(env, 9, demonstrations=path, seed=0)
    batch = pickle.loads(pickle.dumps(shown)).sample(99)
    assert set(batch["state"].ravel()) == set(range(6))
    assert (batch["new_state"] == batch["state"] + 2).all()
    with pytest.raises(ValueError, match="make the buffer with for_env"):
        load(tmp_path / "turns.zip", demonstrations=path)
    untold = StepReplay(9, agents=env.possible_agents, demonstrations=path)
    with pytest.raises(ValueError, match="make the buffer with for_env"):
        untold.add_turn(agent, obs, 0, False, False, 0, state=[0])


def test_unlike_agents_are_sampled_apart():
    replay = StepReplay(9, agents=["a", "b"])
    for t in range(3):
        replay.add_turn("a", [t], 0, False, False, 0)
        replay.add_turn("b", [t, t], 0, False, False, 0)
    assert replay.sample(5, agents=["b"], device="cpu")["obs"].shape == (5, 2)
    with pytest.raises(ValueError, match=r"cannot share arrays.*agents=\[\.\.\.\]"):
        replay.sample(1)


@pytest.mark.parametrize("new_value", [lambda: np.zeros(2), set])
def test_a_turn_is_copied(new_value):
    replay, obs, value = StepReplay(9, agents=["a"]), np.zeros(2), new_value()
    for t in range(4):
        replay.add_turn("a", obs, 0, False, False, 0, value=value)
        obs += 1
        value.add(t) if isinstance(value, set) else value.fill(t + 1)
    batch = held(replay)
    assert batch["obs"][:, 0].tolist() == [0, 1, 2]
    assert [len(v) if isinstance(v, set) else v[0] for v in batch["value"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent": "x"}, "unknown agent 'x'"),
        ({"agent": "c"}, r"'c' has ended and now acts again.*\['a', 'b'\].*mark_reset"),
        ({"action": None}, "needs an action"),
        ({"truncated": True}, "action must be None"),
        ({"action": [1, 2]}, "'actions' has rows of shape"),
        ({"agent": "b", "action": [1, 2]}, "'actions' has rows of shape"),
        ({"obs": [1.0]}, "'obs' has rows of shape"),
        ({"obs": None}, "obs of agent 'a' must be an array"),
        ({"reward": None}, "rewards must be numbers"),
        ({"terminated": 2}, "terminated must be true or false"),
        ({"new_mask": 1}, "from the agent's next turn"),
        ({"env_ids": [0]}, "reserved"),
        ({"weight": -1}, "weight must be finite"),
    ],
)
def test_a_wrong_turn_is_refused_by_name_and_changes_nothing(changes, message):
    replay = StepReplay(9, agents=["a", "b", "c"], alpha=1)
    turn = {"agent": "a", "obs": [0.0, 0.0], "reward": 1, "action": 0}
    turn |= {"terminated": False, "truncated": False}
    for agent in "aab":
        replay.add_turn(**turn | {"agent": agent})
    replay.add_turn(**turn | {"agent": "c", "terminated": True, "action": None})
    before = replay.get_state()
    with pytest.raises(ValueError, match=message):
        replay.add_turn(**turn | changes)
    assert replay.get_state() == before
    replay.add_turn(**turn)
    assert held(replay, 5)["n_step"].tolist() == [2, 1]


def test_turns_and_simultaneous_steps_do_not_mix():
    one = {"player_0": 0}
    replay, step = StepReplay.for_env(connect_four_v3.env(), 9), (one, one, one, one, False, False)
    with pytest.raises(ValueError, match="use add_turn"):
        replay.add(*step)
    for sample in (replay.sample_joint, replay.sample_sequences):
        with pytest.raises(ValueError, match="these take turns"):
            sample(1)
    (team := StepReplay(9, agents=["player_0"])).add(*step)
    vector = StepReplay(9, agents=["player_0"], num_envs=2, autoreset=None)
    for other, message in [
        (team, "simultaneously"),
        (vector, "no num_envs"),
        (StepReplay(9), "ag"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.add_turn("player_0", 0, 0, False, False, 0)
