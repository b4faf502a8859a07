"""Random histories agree with a plain log, whichever features are combined.

Each seed chooses the buffer, its agents and envs, its capacity, and whether it has frames,
hindsight and demonstrations. The buffer is then added to, sampled, updated, saved and interrupted.
"""

import collections
import functools
import itertools
import pickle

import numpy as np
import pytest

from rllib_mabuffers import PrioritizedEpisodeReplayBuffer, StepReplay, load
from rllib_mabuffers.core.common.nests import map_leaves

from ..helpers import is_interrupted
from . import world
from .world import AGENTS

GAMMA, DEMONSTRATION = 0.5, 2**40
FEATURES = ("chunks", "team", "frames", "hindsight", "demonstrations")
COMBINATIONS = [
    dict(zip(FEATURES, chosen, strict=True)) for chosen in itertools.product([0, 1], repeat=5)
]


def dressed(obs):
    """The world's (time, agent) as a goal env would give it, with a stack of three frames."""
    times = (obs[..., 0, None] + np.arange(3) + 7 * obs[..., 1, None]) % 251
    pixels = (times[..., None, None, :] + np.arange(64).reshape(8, 8, 1)).astype(np.uint8)
    return {"observation": pixels, "achieved_goal": obs, "desired_goal": np.full_like(obs, -1)}


def undressed(seen):
    obs, is_blank = seen["achieved_goal"], seen["achieved_goal"][..., 1] == 0
    assert (seen["observation"][~is_blank] == dressed(obs)["observation"][~is_blank]).all()
    assert not seen["observation"][is_blank].any()
    return obs


def reward_fn(achieved, desired, _):
    """The world's own reward, and a bonus that tells the goal."""
    return achieved[:, 0] % 100 - 1 + achieved[:, 1] + 64 * (desired[:, 0] % 100)


def combined(errors):
    return 0.9 * max(errors) + 0.1 * np.mean(errors)


class Run:
    """A buffer, the envs that feed it, and the plain log of what it should hold."""

    def __init__(self, rng, features, capacity, num_envs, **options):
        self.rng, self.features, self.capacity = rng, features, capacity
        self.agents = AGENTS if features["team"] else ["a"]
        self.log, self.priorities, self.largest = [], [], 1.0
        options |= {"alpha": 1, "eps": 0, "seed": 0}
        if features["chunks"]:
            options |= {"replay_mode": "synchronized", "state_key": "state"}
            self.buffer = PrioritizedEpisodeReplayBuffer(capacity, **options)
        else:
            agents = AGENTS if features["team"] else None
            self.buffer = StepReplay(
                capacity, num_envs=num_envs, autoreset=None, agents=agents, **options
            )
        self.envs = [self._env() for _ in range(num_envs)]

    @property
    def head(self):
        return max(0, len(self.log) - self.capacity)

    def _env(self):
        while True:
            lives = {"a": (0, int(self.rng.integers(1, 7)))}
            steps = world.episode_of(lives, self.rng.random() < 0.5)
            steps = world.random_episode(self.rng, True) if self.features["team"] else steps
            if self.features["chunks"]:
                cuts = lambda: self.rng.random() < 0.5  # noqa: E731
                yield from world.chunks_of(steps, cuts, "infos", dressed)
            else:
                yield from steps

    def add(self, interrupt):
        if self.features["chunks"]:
            chunks = [next(self.envs[n]) for n in self.rng.integers(len(self.envs), size=2)]
            steps = [step for _, steps in chunks for step in steps]
            call = functools.partial(self.buffer.add, [chunk for chunk, _ in chunks])
        else:
            steps = [next(env) for env in self.envs]
            call = functools.partial(self._add_steps, steps)
        before = self.buffer.get_state()
        if interrupt(call) and self.buffer.get_state() == before:
            call()
        for step in steps:
            step.id = len(self.log)
            self.log.append(step)
            self.priorities.append(self.largest)

    def _add_steps(self, steps):
        if self.features["team"]:
            world.add_arrays(self.buffer, steps, dressed)
        else:
            obs, actions, rewards, new_obs, *flags = map(
                np.array, zip(*(step.rows["a"] for step in steps), strict=True)
            )
            self.buffer.add(dressed(obs), actions, rewards, dressed(new_obs), *flags)

    def as_the_world_has_it(self, batch):
        """`batch` with the world's observations and rewards, an agent axis and a state."""
        has_axis = "agents" in batch
        axis, batch = 2 if "loss_mask" in batch else 1, batch | {"agents": self.agents}
        if not has_axis:
            for name in batch.keys() & {*world.COLUMNS, "n_step"}:
                batch[name] = map_leaves(lambda leaf: np.expand_dims(leaf, axis), batch[name])
        if "new_obs" in batch:
            goals, seen = batch["obs"]["desired_goal"], batch["obs"]["achieved_goal"]
            is_new = goals[..., 0] > 0
            assert (goals == batch["new_obs"]["desired_goal"]).all()
            assert not is_new.any() or self.features["hindsight"]
            assert (goals[is_new] // [100, 1] == seen[is_new] // [100, 1]).all()
            assert (goals[is_new, 0] > seen[is_new, 0]).all()
            discounts = (1 - GAMMA ** batch["n_step"]) / (1 - GAMMA)
            batch["rewards"] = batch["rewards"] - is_new * 64 * (goals[..., 0] % 100) * discounts
        for name in batch.keys() & {"obs", "new_obs"}:
            batch[name] = undressed(batch[name])
        if not has_axis:
            batch["alive"] = batch["actions"] > 0
            if axis == 2:
                batch["state"] = -batch["obs"][:, :, 0, :1].repeat(3, axis=2)
        return batch


def sample_and_update(run, demonstrations, interrupt):
    rng, sources = run.rng, [run, *filter(None, [demonstrations])]
    n_step, length, burn_in = rng.integers([1, 1, 0], [5, 5, 3]).tolist()
    kinds = ["transitions"] + ["windows", "episodes"] * (not run.features["hindsight"])
    kind = kinds[rng.integers(len(kinds))]
    asked = {"agents": run.agents} if run.features["team"] or run.features["chunks"] else {}
    draw = functools.partial(getattr(run.buffer, "sample_joint"), 12, n_step, GAMMA, **asked)  # noqa: B009
    if kind == "transitions" and not run.features["chunks"]:
        draw = functools.partial(run.buffer.sample, 12, n_step, GAMMA)
    elif kind != "transitions":
        length, burn_in = (length, burn_in) if kind == "windows" else (None, 0)
        draw = functools.partial(run.buffer.sample_sequences, 12, length, burn_in, **asked)
    whole = [world.whole_episodes(source.log, source.head) for source in sources]
    if kind == "episodes" and not any(whole):
        with pytest.raises(ValueError, match="no finished episode"):
            draw()
        return
    interrupt(draw)
    given = draw()
    batch, ids = run.as_the_world_has_it(given), given["batch_indexes"]
    errors = rng.uniform(0.1, 9, batch.get("loss_mask", ids).shape)
    from_demonstrations = given.get("is_demonstration", np.zeros(12, bool))
    if demonstrations and (kind != "episodes" or all(whole)):
        assert from_demonstrations.sum() == 3
    expected = collections.defaultdict(list)
    for source, entries in zip(sources, (~from_demonstrations, from_demonstrations), strict=False):
        part = {n: v if n == "agents" else v[entries] for n, v in batch.items()}
        part["batch_indexes"] %= DEMONSTRATION
        assert (part["batch_indexes"] >= source.head).all()
        if kind == "transitions":
            world.assert_transitions(part, source.log, run.agents, n_step, GAMMA)
            found = [
                ([source.log[n]], [e])
                for n, e in zip(part["batch_indexes"], errors[entries], strict=True)
            ]
        else:
            losses = world.assert_sequences(
                part, source.log, source.head, run.agents, length, burn_in, padded=True
            )
            counted = (
                row[mask] for row, mask in zip(errors[entries], part["loss_mask"], strict=True)
            )
            found = zip(losses, counted, strict=True)
        for steps, counted in found if source is run else ():
            for step in steps:
                expected[step.id].append(combined(counted))
    errors = np.where(batch.get("loss_mask", True), errors, np.nan)
    update = functools.partial(run.buffer.update_priorities, ids, errors)
    before = run.buffer.priorities()
    if interrupt(update) and (run.buffer.priorities() == before).all():
        update()
    for step_id, values in expected.items():
        run.priorities[step_id] = combined(values)
        run.largest = max(run.largest, run.priorities[step_id])
    if kind == "episodes" and whole[0]:
        drawn = run.buffer.sample_sequences(3000, beta=0, **asked)["batch_indexes"]
        assert sorted(set(drawn[drawn < DEMONSTRATION])) == whole[0]


def saved_and_restored(run, path, hindsight, interrupt):
    way = run.rng.integers(3)
    if way == 0:
        return pickle.loads(pickle.dumps(run.buffer))
    if way == 1:
        interrupt(functools.partial(run.buffer.set_state, run.buffer.get_state()))
        return run.buffer
    run.buffer.save(path)
    return load(path, hindsight=hindsight)


@pytest.mark.filterwarnings("ignore:No step of the agents", "ignore:.*saves (nothing|little)")
@pytest.mark.parametrize("seed", range(len(COMBINATIONS)))
def test_a_random_history_agrees_with_the_log(seed, tmp_path):
    rng, features = np.random.default_rng(seed), COMBINATIONS[seed]
    hindsight = {"reward_fn": reward_fn, "share": 0.5} if features["hindsight"] else None
    options, demonstrations = {"hindsight": hindsight}, None
    if features["frames"]:
        options |= {"frame_stack": 3, "compress": bool(rng.integers(2))}
    if features["demonstrations"]:
        demonstrations = Run(rng, features, 999, 1)
        while len(demonstrations.log) < 15:
            demonstrations.add(lambda call: call())
        demonstrations.buffer.export(tmp_path / "demonstrations.parquet")
        options["demonstrations"] = tmp_path / "demonstrations.parquet"
    run = Run(rng, features, int(rng.integers(6, 40)), int(rng.integers(1, 4)), **options)

    def interrupt(call):
        return is_interrupted(call, rng.integers(1, 200) if rng.random() < 0.3 else -1)

    for _ in range(40):
        run.add(interrupt)
        if rng.random() < 0.15:
            run.buffer = saved_and_restored(run, tmp_path / "buffer", hindsight, interrupt)
        if rng.random() < 0.5:
            sample_and_update(run, demonstrations, interrupt)
        assert run.buffer.priorities() == pytest.approx(run.priorities[run.head :])
