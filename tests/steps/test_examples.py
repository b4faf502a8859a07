from examples import central_critic, plain_dqn, tic_tac_toe

import math


def test_plain_dqn_soon_beats_random_play():
    *_, (_, learned) = plain_dqn.train(0, 12_000)
    *_, (_, control) = plain_dqn.train(0, 4000, learns=False)
    assert learned > 2 * control


def test_tic_tac_toe_soon_loses_half_as_often_as_random_play():
    *_, (_, q) = tic_tac_toe.train(0, games=800, every=800)
    learned, control = (tic_tac_toe.against_random(q, 200, epsilon) for epsilon in (0, 1))
    assert learned["loses"] < control["loses"] / 2


def test_the_central_critic_trains(monkeypatch):
    monkeypatch.setattr(central_critic, "WARM_UP", 25)
    returns = list(central_critic.train(3))
    assert len(returns) == 3
    assert all(math.isfinite(own) and own < 0 for own in returns)
