import numpy as np
import pytest
from ray.rllib.utils.minibatch_utils import ShardEpisodesIterator

from .helpers import CLASSES, P, chunk, prioritized, team

REQUEST = {"batch_length_T": 5, "lookback": 1, "min_batch_length_T": 2}


@pytest.mark.parametrize("kind", CLASSES)
def test_sequences_stay_within_an_agent_and_outlast_their_burn_in(kind):
    buffer = kind(seed=0)
    buffer.add(team([8, 4, 2], dict.fromkeys(range(3), "m")))
    episodes = buffer.sample(600, **REQUEST)
    assert 600 <= sum(map(len, episodes)) < 605
    assert {(e.agent_id, e.t_started, len(e)) for e in episodes} == {
        *((0, t, min(5, 8 - t)) for t in range(6)),
        *((1, t, 4 - t) for t in range(2)),
    }
    for episode in episodes:
        start = 100 * episode.agent_id + episode.t_started
        assert episode.get_observations() == list(range(start, start + len(episode) + 1))
        assert episode.is_terminated == (episode.t == [8, 4][episode.agent_id])
        if episode.t_started:
            state = episode.get_extra_model_outputs("state_out", -1, neg_index_as_lookback=True)
            assert state["h"].tolist() == [episode.t_started] * 2


def test_a_module_with_nothing_but_burn_in_is_left_out():
    buffer = prioritized()
    buffer.add(team([4, 2]))
    assert {episode.module_id for episode in buffer.sample(9, **REQUEST)} == {"m0"}


def test_an_evicted_lookback_reads_as_a_fresh_state():
    buffer = prioritized(3)
    buffer.add(team([8]))
    (episode,) = buffer.sample(1, **REQUEST)
    state = episode.get_extra_model_outputs("state_out", -1, neg_index_as_lookback=True)
    assert (episode.t_started, state["h"].tolist()) == (5, [0, 0])


def test_columns_hold_the_same_sequences():
    first, second = prioritized(), prioritized()
    for buffer in (first, second):
        buffer.add(team([8]))
    episodes, batch = first.sample(40, **REQUEST), second.sample_batch(40, **REQUEST)["m0"]
    assert batch["seq_lens"].tolist() == [len(episode) for episode in episodes]
    for i, episode in enumerate(episodes):
        padding, obs = [0] * (5 - len(episode)), episode.get_observations()
        assert batch["obs"][i].tolist() == obs[:-1] + padding
        assert batch["new_obs"][i].tolist() == obs[1:] + padding
        assert batch["weights"][i].tolist() == [1] * len(episode) + padding
        assert batch["terminateds"][i].sum() == episode.is_terminated
        assert batch["state_in"]["h"][i, 0] == episode.t_started
        assert batch["next_state_in"]["h"][i, 0] == episode.t_started + 1


@pytest.mark.parametrize(
    ("errors", "expected"),
    [([[99, 99, 2, 4, np.nan]], 3.9), ([99, 99, 2, 4], 3.9), ([7], 7)],
)
def test_errors_on_burn_in_and_padding_are_ignored(errors, expected):
    buffer = prioritized()
    buffer.add(team([4]))
    buffer.update_priorities({"m0": ([1, 2, 3], [0, 0, 0])})
    (episode,) = buffer.sample(1, **REQUEST)
    assert len(episode) == 4
    buffer.update_priorities(np.array(errors), "m0")
    assert buffer.priorities() == pytest.approx([expected, 0, expected, expected], abs=1e-9)


@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_synchronized_sequences_start_at_one_env_step(mode):
    buffer = prioritized(replay_mode=mode)
    buffer.add(team([12, 5]))
    draws = {}
    request = {"batch_length_T": 6, "min_batch_length_T": 2, "replay_mode": "synchronized"}
    for episode in buffer.sample(3000, **request):
        draws.setdefault(episode.multi_agent_episode_id, []).append(episode)
    assert {tuple((e.t_started, len(e)) for e in draw) for draw in draws.values()} == {
        *(((t, 6), (t, 5 - t)) for t in range(3)),
        *(((t, min(6, 12 - t)),) for t in range(3, 10)),
    }


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("mode", ["independent", "synchronized"])
def test_episodes_that_are_all_burn_in_do_not_crowd_out_the_others(kind, mode):
    buffer = kind(replay_mode=mode, seed=0)
    buffer.add([team([20]) for _ in range(50)], weight=1e-6 if kind is CLASSES[1] else None)
    buffer.add([team([3]) for _ in range(200)])
    before = buffer.priorities()
    batch = buffer.sample_batch(256, batch_length_T=8, min_batch_length_T=4)["m0"]
    assert 256 <= batch["seq_lens"].sum() < 264
    assert batch["seq_lens"].min() > 4
    assert (batch["weights"][batch["loss_mask"]] == 1).all()
    assert (buffer.priorities() == before).all()


@pytest.mark.parametrize("burn_in", [0, 1])
def test_errors_from_several_learners_go_to_the_steps_of_each_piece(burn_in):
    """RLlib cuts a sequence in two where that gives its learners equal shares."""
    buffer = prioritized(num_learners=3)
    buffer.add(chunk(0, 90))
    episodes = buffer.sample(28, batch_length_T=7, min_batch_length_T=burn_in)
    pieces = [piece for share in ShardEpisodesIterator(episodes, 3) for piece in share]
    assert len(pieces) > len(episodes)
    errors, expected = np.full((len(pieces), 7), np.nan), [[] for _ in range(90)]
    for n, piece in enumerate(pieces):
        errors[n, burn_in : len(piece)] = n + 2
        drawn = next(episode.t_started for episode in episodes if episode.id_ == piece.id_)
        for step in {drawn, *piece.get_actions()[burn_in:]} if len(piece) > burn_in else ():
            expected[step].append(n + 2)
    buffer.update_priorities(errors, P)
    assert buffer.priorities() == pytest.approx(
        [0.9 * max(found) + 0.1 * np.mean(found) if found else 1 for found in expected]
    )
