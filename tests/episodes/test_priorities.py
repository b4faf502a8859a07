from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

from .helpers import P, chunk, prioritized, table, team


def test_where_priorities_come_from():
    buffer = prioritized(eps=0.25)
    buffer.add(team([1, 1]), weight=2.0)
    buffer.add(team([1, 1]), weight={"m1": 3})
    assert (buffer.priorities("m0").tolist(), buffer.priorities("m1").tolist()) == ([2, 1], [2, 3])
    buffer.update_priorities({"m0": ([0, 1], [-5, 0])})
    buffer.add(team([1, 1]))
    assert buffer.priorities("m0").tolist() == [5.25, 0.25, 5.25]
    assert buffer.priorities("m1").tolist() == [2, 3, 1]


def test_a_weights_output_gives_the_first_priorities():
    buffer = prioritized()
    buffer.add(chunk(0, 2, extra_model_outputs={"weights": [2.0, 8.0]}))
    assert table(buffer, "obs", "weights", include_extra_model_outputs=True) == [(0, 1), (1, 0.25)]


def test_errors_go_to_the_latest_sample_and_nothing_piles_up():
    buffer = prioritized()
    buffer.add(team([30, 30]))
    for _ in range(30):
        latest = [episode for episode in buffer.sample(4) if episode.module_id == "m0"]
    buffer.update_priorities([10 + episode.t_started for episode in latest], "m0")
    drawn = {episode.t_started for episode in latest}
    assert buffer.priorities("m0").tolist() == [10 + t if t in drawn else 1 for t in range(30)]
    assert [entry["ids"]["shape"] for entry in buffer.get_state()["history"]] == [[4], [4]]


def test_updates_for_evicted_rows_are_dropped_and_bad_ones_refused():
    buffer = prioritized(2)
    buffer.add(chunk(0, 2))
    with pytest.raises(ValueError, match="no sample"):
        buffer.update_priorities([1.0])
    buffer.sample(3)
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priorities([2, np.nan, 2])
    with pytest.raises(ValueError, match="2 errors for 3"):
        buffer.update_priorities([2, 2], P)
    assert buffer.priorities().tolist() == [1, 1]
    buffer.add(chunk(2, 4))
    buffer.update_priorities(np.full(3, 9.0))
    assert buffer.priorities().tolist() == [1, 1]
    assert buffer.stats()[f"policy_{P}"]["dropped_updates"] == 3


def test_draws_follow_the_priorities_while_the_table_grows():
    buffer = prioritized(200, alpha=0.5, beta=0.4)
    for turn in range(60):
        lives = [5] * (1 + turn // 20)
        buffer.add(team(lives, dict.fromkeys(range(3), "m")), weight=1 + turn % 7)
    priorities, batch = buffer.priorities("m"), buffer.sample_batch(300_000)["m"]
    drawn = batch["batch_indexes"] - (buffer.get_added_timesteps("m") - len(priorities))
    shares = priorities**0.5 / (priorities**0.5).sum()
    assert stats.chisquare(np.bincount(drawn), shares * len(drawn)).pvalue > 0.001
    np.testing.assert_allclose(batch["weights"], priorities[drawn] ** -0.2)


@pytest.mark.parametrize("mode", ["synchronized", "Lockstep"])
def test_synchronized_samples_have_all_agents_of_the_same_steps(mode):
    buffer = prioritized(replay_mode=mode)
    buffer.add(team([3, 2, 3], {0: "a", 1: "a", 2: "b"}))
    steps = {}
    for episode in buffer.sample(60):
        steps.setdefault(episode.multi_agent_episode_id, []).append(episode)
    assert len(steps) == 60
    seen = {
        tuple((e.get_observations(0), e.is_terminated) for e in step) for step in steps.values()
    }
    assert {tuple(sorted(step)) for step in seen} == {
        ((0, False), (100, False), (200, False)),
        ((1, False), (101, True), (201, False)),
        ((2, True), (202, True)),
    }


def test_a_synchronized_step_combines_errors_that_arrive_module_by_module():
    buffer = prioritized(replay_mode="synchronized")
    buffer.add(team([1, 1]))
    buffer.sample(1)
    buffer.update_priorities([10.0], "m0")
    buffer.update_priorities([2.0], "m1")
    assert buffer.priorities("m0") == pytest.approx([9.6])


def test_a_synchronized_request_to_an_independent_buffer_updates_rows():
    buffer = prioritized()
    buffer.add(team([9, 9]))
    first, second = buffer.sample(1, replay_mode="synchronized")
    assert first.t_started == second.t_started
    buffer.update_priorities([7.0], "m1")
    assert buffer.priorities("m1")[second.t_started] == 7
    assert buffer.priorities("m0").max() == 1


def test_no_transition_is_torn_by_other_threads():
    buffer = prioritized(50)
    buffer.add(chunk(0, 1))

    def add(name):
        for t in range(400):
            buffer.add(chunk(t, t + 1, name, base=1000 * name))

    def learn():
        for _ in range(300):
            batch = buffer.sample_batch(16, n_step=3, gamma=1)[P]
            np.testing.assert_array_equal(batch["new_obs"] - batch["obs"], batch["rewards"])
            buffer.update_priorities({P: (batch["batch_indexes"], batch["obs"])})

    with ThreadPoolExecutor(4) as pool:
        for job in [*(pool.submit(add, n) for n in (1, 2)), *(pool.submit(learn) for _ in "ab")]:
            job.result()
    assert buffer.get_added_timesteps() == 801


def test_a_synchronized_step_combines_errors_across_a_later_sample():
    buffer = prioritized(replay_mode="synchronized")
    buffer.add(team([1, 1]))
    buffer.update_priorities({"m0": ([0], [10.0])})
    buffer.sample(1)
    buffer.update_priorities({"m1": ([0], [2.0])})
    assert buffer.priorities() == pytest.approx([9.6])
