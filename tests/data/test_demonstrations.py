import copy

import numpy as np
import pytest
from scipy import stats

from rllib_mabuffers import PrioritizedEpisodeReplayBuffer, StepReplay, load

from ..helpers import assert_same
from .helpers import flat, sample_of, update


def shown(lengths=(4, 2), **columns):
    """Their observations are negative, and their floats wider than the buffer's own."""
    table = flat(lengths, terminated=[0])
    for name in ("observations", "next_observations"):
        table[name] = table[name].astype(np.float64) - [9, 0]
    return table | columns


def test_they_fill_a_sample_at_first_then_their_share_and_are_never_evicted(new):
    buffer = new(5, demonstrations=shown())
    assert len(buffer) == 0
    assert sample_of(buffer, 8)["is_demonstration"].all()
    for _ in range(9):
        buffer.add_dataset(flat([3]))
    batch = sample_of(buffer, 400, n_step=3)
    assert (len(buffer), batch["is_demonstration"].sum(), batch["obs"].dtype) == (
        5,
        100,
        np.float32,
    )
    assert (batch["is_demonstration"] == (batch["obs"][:, 0] < 0)).all()
    assert len(set(batch["batch_indexes"])) == 5 + 6
    assert (batch["new_obs"] - batch["obs"] == np.outer(batch["n_step"], [0, 1])).all()
    assert 35 < sum(sample_of(buffer, 1)["is_demonstration"].sum() for _ in range(200)) < 65


def test_each_source_has_its_own_priorities_and_weights(new):
    buffer = new(9, demonstrations=shown([2]), demonstration_share=0.5, beta=1)
    buffer.add_dataset(flat([2]))
    batch = sample_of(buffer, 99)
    errors = np.where(
        batch["is_demonstration"], 100 * (1 + 8 * batch["obs"][:, 1]), 1 + batch["obs"][:, 1]
    )
    before = buffer.get_state()
    for wrong in (0, -1):
        with pytest.raises(ValueError, match="finite"):
            update(
                buffer,
                batch["batch_indexes"],
                np.where(np.arange(99) == wrong % 99, np.nan, errors),
            )
    assert buffer.get_state() == before
    update(buffer, batch["batch_indexes"], errors)
    batch = sample_of(buffer, 6000)
    kinds = (2 * batch["is_demonstration"] + batch["obs"][:, 1]).astype(int)
    assert stats.chisquare(np.bincount(kinds), [1000, 2000, 300, 2700]).pvalue > 1e-3
    assert batch["weights"] == pytest.approx(np.take([1, 1 / 2, 1, 1 / 9], kinds), rel=1e-4)


def test_snapshots_states_and_copies_hold_them(new, tmp_path):
    buffer = new(9, demonstrations=shown(), demonstration_share=0.5)
    buffer.add_dataset(flat([5]))
    batch = sample_of(buffer, 20)
    update(buffer, batch["batch_indexes"], batch["rewards"])
    buffer.save(tmp_path / "buffer")
    restored = new(9, demonstration_share=0.5)
    restored.set_state(buffer.get_state())
    others = [load(tmp_path / "buffer"), restored, copy.deepcopy(buffer)]
    expected = dict(sample_of(buffer, 50))
    for other in others:
        assert_same(dict(sample_of(other, 50)), expected)
    replaced = load(tmp_path / "buffer", demonstrations=shown([1]))
    assert len(set(sample_of(replaced, 200)["batch_indexes"])) <= 5 + 1


@pytest.mark.parametrize("length", [None, 3])
def test_sequences_of_both_sources_are_padded_alike_and_updated(length):
    replay = StepReplay(9, alpha=1, seed=0, demonstrations=shown([5]), demonstration_share=0.5)
    replay.add_dataset(flat([2]))
    batch = replay.sample_sequences(40, length)
    mask, is_shown = batch["loss_mask"], batch["is_demonstration"]
    assert (is_shown.sum(), mask.shape[1], mask[~is_shown].sum(1).max()) == (20, length or 5, 2)
    assert (np.diff(batch["obs"][..., 1])[mask] == 1).all()
    replay.update_priorities(batch["batch_indexes"], np.where(mask, 3 + is_shown[:, None], np.nan))
    assert replay.priorities() == pytest.approx([3, 3])
    assert replay.stats(debug=True)["demonstrations"]["priority_min"] == pytest.approx(4)


def test_modules_mix_where_both_sources_have_them_and_errors_find_their_rows():
    table = shown([2, 3], module_id=np.array(["both"] * 2 + ["shown"] * 3))
    buffer = PrioritizedEpisodeReplayBuffer(99, demonstrations=table, seed=0)
    buffer.add_dataset(flat([6, 3]) | {"module_id": np.array(["both"] * 6 + ["own"] * 3)})
    batches = buffer.sample_batch(40, include_ids=True).policy_batches
    shares = {module: own["is_demonstration"].mean() for module, own in batches.items()}
    assert shares == {"both": 0.25, "own": 0, "shown": 1}
    assert len(set(batches["both"]["eps_id"])) == 2
    padded = buffer.sample_batch(40, batch_length_T=5)["both"]
    assert (np.diff(padded["obs"][..., 1])[padded["loss_mask"][:, 1:]] == 1).all()
    episodes = buffer.sample(40, modules_to_sample="both")
    marks = [own.get_extra_model_outputs("is_demonstration", 0) for own in episodes]
    buffer.update_priorities(np.where(marks, 7, 2), "both")
    assert set(buffer.priorities("both").round(3)) == {2}
    assert buffer.stats(debug=True)["demonstrations"]["policy_both"][
        "priority_max"
    ] == pytest.approx(7)
    assert buffer.get_metrics()["num_env_steps_added"] == 9


def test_what_does_not_fit_is_refused_and_an_idle_share_is_named(new):
    with pytest.raises(ValueError, match="demonstration_share"):
        new(9, demonstrations=shown(), demonstration_share=25)
    with pytest.raises(ValueError, match="no demonstrations"):
        new(9, demonstrations=flat([1], following=False))
    buffer, idle = (
        new(9, demonstrations=shown(actions=np.zeros((6, 3)))),
        new(9, demonstration_share=0.5),
    )
    buffer.add_dataset(flat([3])), idle.add_dataset(flat([3]))
    with pytest.raises(ValueError, match="do not fit the other steps: column 'actions'"):
        sample_of(buffer, 8)
    with pytest.warns(UserWarning, match="demonstration_share has no effect"):
        sample_of(idle, 1)


def test_a_dict_says_how_to_read_them_and_their_share_may_be_a_schedule(new, tmp_path):
    table = shown()
    table["reward"] = table.pop("rewards")
    given = {"source": table, "columns": {"rewards": "reward"}}
    buffer = new(99, demonstrations=given, demonstration_share=[[2, 1], [10, 0]])
    shares = []
    for _ in range(3):
        buffer.add_dataset(flat([4]))
        buffer.save(tmp_path / "buffer")
        buffer = load(tmp_path / "buffer")
        shares.append(sample_of(buffer, 40)["is_demonstration"].mean())
    assert shares == [0.75, 0.25, 0]
    assert len(sample_of(new(9, demonstrations=shown(source=np.zeros(6))), 3)["obs"]) == 3
    with pytest.warns(UserWarning, match="'actions' of demonstrations has no effect"):
        new(9, demonstrations=given | {"actions": "env"})
    for options, message in [
        ({"demonstrations": given | {"colums": {}}}, "takes the keys.*colums"),
        ({"demonstrations": given | {"actions": "raw"}}, "one of 'env', 'normalized'"),
        ({"demonstrations": given, "demonstration_share": [[0, 2]]}, "from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            new(9, **options)
