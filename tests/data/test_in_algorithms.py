import json

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_mabuffers import DQNConfig, SACConfig

from ..algorithms.helpers import EchoLearner, brief, trained
from ..algorithms.teams import LSTM, SMALL, squad
from .helpers import flat

pytestmark = pytest.mark.usefixtures("ray_running")


class Walk(gym.Env):
    """Walks one unit a step for 5 steps, away from its goal. Its own rewards are all 0."""

    observation_space = gym.spaces.Dict(
        dict.fromkeys(["observation", "achieved_goal", "desired_goal"], gym.spaces.Box(-9, 9, (1,)))
    )

    def __init__(self, config):
        self.action_space = gym.spaces.Box(0, 4, (1,)) if config else gym.spaces.Discrete(2)

    def observe(self):
        at = np.float32([self.at])
        return {"observation": at, "achieved_goal": at, "desired_goal": np.float32([-1])}

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return self.observe(), {}

    def step(self, action):
        self.at += 1
        return self.observe(), 0.0, False, self.at == 5, {}


def distance(achieved, desired, _):
    return 100 + (desired - achieved)[:, 0]


@pytest.mark.parametrize("kind", [DQNConfig, SACConfig])
def test_hindsight_reaches_the_learner_and_outlasts_a_checkpoint(kind, tmp_path):
    hindsight = {"reward_fn": distance, "strategy": "final", "share": 1}
    config = brief(kind(), Walk, hindsight=hindsight).training(store_buffer_in_checkpoints=True)
    config.environment(env_config={"continuous": True} if kind is SACConfig else {})
    with trained(config.rl_module(model_config=SMALL)) as (algo, _):
        assert np.median(algo.local_replay_buffer.priorities()) > 90
        algo.save(str(tmp_path))
    algo = Algorithm.from_checkpoint(str(tmp_path))
    assert algo.local_replay_buffer.sample_batch(9)["default_policy"]["rewards"].min() >= 100
    algo.stop()


def test_dqn_learns_from_demonstrations_and_updates_their_priorities():
    table = flat([4])
    wide = {name: np.tile(table[name], 2).astype(float) for name in table if "observations" in name}
    config = brief(DQNConfig(), "CartPole-v1", demonstrations=table | wide | {"rewards": [50] * 4})
    with trained(config.training(learner_class=EchoLearner), 2) as (algo, _):
        stats = algo.local_replay_buffer.stats(debug=True)
    assert stats["demonstrations"]["policy_default_policy"]["priority_min"] == pytest.approx(50)
    assert stats["policy_default_policy"]["priority_max"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("normalizes", [True, False])
def test_sac_scales_their_actions_as_its_own_and_only_once(normalizes, tmp_path):
    table = {
        "obs": np.zeros((3, 3)),
        "actions": [-2, 1, 2],
        "rewards": [0] * 3,
        "terminateds": [0, 0, 1],
    }

    def actions_of(source, exported=None):
        config = brief(SACConfig(), "Pendulum-v1", demonstrations=source, demonstration_share=1)
        with trained(config.environment(normalize_actions=normalizes)) as (algo, _):
            buffer = algo.local_replay_buffer
            if exported:
                buffer.export(exported)
            own = buffer.sample_batch(2000)["default_policy"]["actions"]
            return set(own[:, 0].tolist()), {row.item() for row in buffer.to_pandas()["actions"]}

    shown, own = actions_of(table, tmp_path / "own")
    assert shown == ({-1, 0.5, 1} if normalizes else {-2, 1, 2})
    assert actions_of(tmp_path / "own")[0] == own
    (path := tmp_path / "scaled.json").write_text(
        json.dumps(table | {"type": "SampleBatch", "obs": [[0] * 3] * 3, "actions": [-1, 0.5, 1]})
    )
    assert actions_of({"source": path, "actions": "normalized"})[0] == shown
    with pytest.raises(ValueError, match="could be the env's, or be normalized"):
        actions_of(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({}, "obs, with rows of shape"), ({"module_id": ["expert"] * 3}, "modules .'expert'.")],
)
def test_demonstrations_that_fit_no_module_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        brief(DQNConfig(), "CartPole-v1", demonstrations=flat([3]) | change).build_algo()


def test_qmix_learns_from_a_teams_exported_episodes(tmp_path):
    with trained(squad()) as (algo, _):
        algo.local_replay_buffer.export(tmp_path / "team")
    with trained(squad(model=LSTM, replay_buffer_config={"demonstrations": tmp_path / "team"})) as (
        algo,
        _,
    ):
        batch = algo.local_replay_buffer.sample_sequences(40)
        assert batch["is_demonstration"].sum() == 10
        assert batch["weights"][batch["is_demonstration"]].min() < 1
