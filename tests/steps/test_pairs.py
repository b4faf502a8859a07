"""A column with a value after the step, such as `mask` and `new_mask`, is sampled like `obs`."""

import numpy as np
import pytest

from rllib_mabuffers import StepReplay
from rllib_mabuffers.core import nests

from ..joint.world import AGENTS, steps_without_end
from .helpers import held


def as_mask(obs):
    """A nest that differs wherever `obs` does, and is zeros where that is."""
    obs = np.asarray(obs)
    return {"big": (2 * obs).astype(np.int64), "small": (obs[..., 1] > 0,)}


def assert_like_obs(replay, after):
    for n_step in (1, 3):
        batch = replay.sample(60, n_step)
        np.testing.assert_equal(batch["mask"], as_mask(batch["obs"]))
        np.testing.assert_equal(batch[after], as_mask(batch["new_obs"]))
    for window in ((3, 1), (1, 0), (None, 0)):
        batch = replay.sample_sequences(30, *window)
        np.testing.assert_equal(batch["mask"], as_mask(batch["obs"]))
        assert after not in batch


@pytest.mark.parametrize("after", ["new_mask", "next_mask"])
@pytest.mark.parametrize("seed", range(3))
def test_teams_that_shrink_and_grow_with_an_export_as_demonstrations(seed, after, tmp_path):
    def filled(**options):
        replay = StepReplay(40, agents=AGENTS, seed=seed, **options)
        for _, step in zip(range(70), steps_without_end(rng, False), strict=False):
            values = [{a: row[n] for a, row in step.rows.items()} for n in range(6)]
            masks = [{a: as_mask(obs) for a, obs in values[n].items()} for n in (0, 3)]
            values[3] |= step.joining
            replay.mark_reset() if step.t == 0 else None
            replay.add(*values, **dict(zip(["mask", after], masks, strict=True)))
        return replay

    rng = np.random.default_rng(seed)
    assert_like_obs(replay := filled(), after)
    replay.export(tmp_path / "steps.parquet")
    assert_like_obs(filled(demonstrations=tmp_path / "steps.parquet"), after)


@pytest.mark.parametrize("after", ["new_mask", "next_mask"])
def test_a_vector_env_with_reset_steps(after):
    replay = StepReplay(50, num_envs=2, autoreset="next_step", seed=0)
    for t in range(60):
        obs, new_obs = (np.array([[n, 1.0], [-n, 2]]) for n in (t + 1, t + 2))
        masks = {"mask": as_mask(obs), after: as_mask(new_obs)}
        replay.add(obs, [0, 0], [1, 1], new_obs, [t % 5 == 4, False], [False, t % 7 == 6], **masks)
    assert_like_obs(replay, after)


def test_only_pairs_come_from_the_last_step_and_they_need_not_follow_on():
    replay = StepReplay(9)
    for t in range(3):
        further = {"value": t, "new_value": 10 + t, "new_record": t, "next_actions": 20 + t}
        replay.add(t, t, 1, t + 1, False, False, state=-t, next_state=-t - 1, **further)
    found = nests.map_leaves(np.ndarray.tolist, held(replay, 2))
    assert (found["value"], found["new_value"]) == ([0, 1, 2], [11, 12, 12])
    assert (found["new_record"], found["next_actions"]) == ([0, 1, 2], [21, 22, 22])
    assert found["new_state"] == [-2, -3, -3]
