from examples import central_critic, plain_dqn

import math


def test_plain_dqn_soon_beats_random_play():
    *_, (_, learned) = plain_dqn.train(0, 12_000)
    *_, (_, control) = plain_dqn.train(0, 4000, learns=False)
    assert learned > 2 * control


def test_the_central_critic_trains(monkeypatch):
    monkeypatch.setattr(central_critic, "WARM_UP", 25)
    returns = list(central_critic.train(3))
    assert len(returns) == 3
    assert all(math.isfinite(own) and own < 0 for own in returns)
