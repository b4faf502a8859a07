from examples import league

import pytest


@pytest.mark.usefixtures("ray_running")
def test_it_keeps_a_league_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(league, "FREEZE_EVERY", 1)
    monkeypatch.setattr(league, "LEAGUE_SIZE", 1)
    for algo, _ in league.train(tmp_path, 1):
        frozen = algo.get_module("main").get_state()
        copied = algo.get_module("past_00001").get_state()
        assert all((copied[name] == frozen[name]).all() for name in frozen)
    for algo, result in league.train(tmp_path, 2):
        assert "past_00001" in result["env_runners"]["module_episode_returns_mean"]
        assert set(algo.config.policies) == {"main", "past_00002"}
        assert algo.local_replay_buffer.get_module_ids() == ["main"]
        assert len(algo.local_replay_buffer) >= 4000
    assert [path.name for path in tmp_path.iterdir()] == ["iteration_00002"]
