"""A setting of our configs takes effect, or is refused or warned about by name."""

import json
import re

import pytest
import yaml
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.learners.classes import intrinsic_curiosity_learners as curiosity
from ray.rllib.examples.rl_modules.classes.intrinsic_curiosity_model_rlm import (
    IntrinsicCuriosityModel,
)

from rllib_mabuffers import SAC, ApexDQNConfig, DQNConfig, SACConfig
from rllib_mabuffers.compat import unread_settings as unread
from rllib_mabuffers.compat.learners import can_skip_connector

from ..batches.helpers import P
from .helpers import Counting, EchoLearner, brief, old_stack, trained, two_policies

SMALL = {"fcnet_hiddens": [8], "head_fcnet_hiddens": [8]}
ICM = curiosity.ICM_MODULE_ID


def old_dqn():
    return old_stack(DQNConfig())


def old_sac():
    return old_stack(SACConfig())


def through_json(config):
    """As Tune saves and restores a trial's config. What JSON cannot hold comes back unchanged."""
    kept = {}

    def keep(value):
        kept[id(value)] = value
        return {"kept": id(value)}

    text = json.dumps(config.to_dict(), default=keep)
    return json.loads(text, object_hook=lambda found: kept.get(found.get("kept"), found))


def curious(config):
    model = {f"{part}_net_hiddens": [8] for part in ("feature", "inverse", "forward")}
    icm = RLModuleSpec(IntrinsicCuriosityModel, learner_only=True, model_config=model)
    specs = MultiRLModuleSpec(rl_module_specs={P: RLModuleSpec(), ICM: icm})
    return config.rl_module(rl_module_spec=specs, model_config=SMALL).training(
        learner_class=curiosity.DQNTorchLearnerWithCuriosity,
        learner_config_dict={"intrinsic_reward_coeff": 0.05, "forward_loss_weight": 0.2},
    )


@pytest.mark.usefixtures("ray_running")
def test_a_connector_that_rllibs_curiosity_learner_adds_runs():
    with trained(curious(brief(DQNConfig(), "CartPole-v1"))) as (algo, result):
        assert result["learners"][ICM]["mean_intrinsic_rewards"] > 0
        assert len(set(algo.local_replay_buffer.priorities())) > 10


@pytest.mark.usefixtures("ray_running")
def test_the_built_connector_decides_whether_the_learner_gets_columns():
    class Builds(EchoLearner):
        def build(self):
            super().build()

    config = two_policies(brief(DQNConfig(), Counting)).rl_module(model_config=SMALL)
    with trained(config.training(learner_class=Builds)) as (algo, _):
        learner = algo.learner_group._learner
        assert can_skip_connector(learner)
        learner._learner_connector.remove("AddTimeDimToBatchAndZeroPad")
        assert "learner_connector" in algo.train()["learners"]["__all_modules__"]


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize("key", ["beta", "prioritized_replay_beta"])
def test_the_next_sample_follows_a_change_of_beta_and_other_changes_are_named(key):
    weights = []

    class Notes(EchoLearner):
        def compute_loss_for_module(self, *, batch, **kwargs):
            weights.append(batch["weights"].min().item())
            return super().compute_loss_for_module(batch=batch, **kwargs)

    def anneal(*, algorithm, **_):
        algorithm.config.replay_buffer_config[key] = 1.0

    config = two_policies(brief(DQNConfig(), Counting, **{key: 0})).training(learner_class=Notes)
    config.callbacks(on_train_result=anneal).rl_module(model_config=SMALL)
    with trained(config) as (algo, _):
        assert set(weights) == {1}
        weights.clear()
        algo.config.replay_buffer_config["alpha"] = 0.1
        with pytest.warns(UserWarning, match=r"\['alpha'\] has no effect") as caught:
            algo.train()
        assert not any("beta" in str(warning.message) for warning in caught)
        assert max(weights) < 1


@pytest.mark.parametrize("config", [DQNConfig, SACConfig, ApexDQNConfig, old_dqn, old_sac])
def test_the_defaults_give_no_warning_also_after_json(config, recwarn):
    config().validate()
    type(config())().update_from_dict(through_json(config())).validate()
    assert not [str(each.message) for each in recwarn if each.category is UserWarning]


@pytest.mark.parametrize(
    ("config", "name", "value", "advice"),
    [
        (ApexDQNConfig, "num_gpus", 1, "num_gpus_per_learner"),
        (ApexDQNConfig, "model", {"fcnet_hiddens": [8]}, "model_config"),
        (ApexDQNConfig, "hiddens", [8], "head_fcnet_hiddens"),
        (ApexDQNConfig, "epsilon", 0.1, "fixed rate"),
        (ApexDQNConfig, "sample_timeout_s", 1, "never waits"),
        (ApexDQNConfig, "timeout_s_replay_manager", 1, ""),
        (ApexDQNConfig, "optimizer", {"num_replay_shards": 1}, "num_replay_buffer_shards"),
        (ApexDQNConfig, "replay_buffer_config", {"no_local_replay_buffer": False}, "shards"),
        (DQNConfig, "noisy", True, ""),
        (DQNConfig, "clip_rewards", True, "env"),
        (DQNConfig, "buffer_size", 10, "capacity"),
        (DQNConfig, "gamme", 0.9, "gamma"),
        (DQNConfig, "replay_buffer_config", {"learning_starts": 5}, "num_steps_sampled_before"),
        (DQNConfig, "replay_buffer_config", {"worker_side_prioritization": True}, "Ape-X"),
        (SACConfig, "q_model_config", {"fcnet_hiddens": [8]}, "model_config"),
        (SACConfig, "num_epochs", 2, "training_intensity"),
        (old_dqn, "epsilon", 0.1, "exploration_config"),
        (old_dqn, "prioritized_replay_eps", 0.1, "replay_buffer_config"),
        (old_sac, "actor_lr", 0.1, "optimization_config"),
    ],
)
def test_a_setting_that_nothing_reads_is_named(config, name, value, advice):
    with pytest.warns(UserWarning, match=f"{name}.*{advice}"):
        config().update_from_dict({name: value}).validate()


def test_the_settings_listed_as_unread_exist_in_rllib():
    known = vars(DQNConfig()).keys() | vars(SACConfig()).keys() | {"use_env_runner_state_server"}
    assert unread.ON_THE_DEFAULT_STACK.keys() | unread.ON_THE_OLD_STACK.keys() <= known


def test_a_subclass_may_add_settings_but_its_unread_defaults_are_named():
    class Mine(DQNConfig):
        def __init__(self):
            super().__init__()
            self.bonus, self.hiddens = 0.5, [8]

    config = Mine().update_from_dict({"bonus": "1e-2"})
    with pytest.warns(UserWarning, match="hiddens") as caught:
        config.validate()
    assert config.bonus == 0.01
    assert not any("bonus" in str(warning.message) for warning in caught)


@pytest.mark.usefixtures("ray_running")
def test_a_range_of_n_steps_trains_after_json():
    config = brief(SACConfig(), "Pendulum-v1").training(n_step=(1, 3))
    config.env_runners(rollout_fragment_length=10).rl_module(model_config=SMALL)
    saved = through_json(config)
    assert saved["n_step"] == [1, 3]
    SAC.default_resource_request(dict(saved))
    algo = SAC(saved)
    try:
        assert 1 < algo.train()["replay_buffer"]["actual_n_step"] < 3
    finally:
        algo.stop()


YAML = """
gamma: 9e-1
grad_clip: None
seed: 1e3
train_batch_size_per_learner: 1e2
rollout_fragment_length: 1e1
training_intensity: 25e-1
target_network_update_freq: 1.0e+3
num_steps_sampled_before_learning_starts: 1e4
store_buffer_in_checkpoints: "false"
policies: [a, b]
_model_config: {fcnet_hiddens: [1e2], own: 1e2}
evaluation_config: {gamma: 5e-1}
"""


@pytest.mark.parametrize(
    ("config", "rate"), [(DQNConfig, "lr"), (SACConfig, "actor_lr"), (ApexDQNConfig, "lr")]
)
def test_values_from_yaml_mean_the_same(config, rate):
    config = config().update_from_dict(yaml.safe_load(f"{YAML}{rate}: [[0, 1e-3], [1e5, 1e-4]]"))
    config.validate()
    expected = {
        "gamma": 0.9,
        "grad_clip": None,
        "seed": 1000,
        "train_batch_size_per_learner": 100,
        "rollout_fragment_length": 10,
        "training_intensity": 2.5,
        "target_network_update_freq": 1000,
        "num_steps_sampled_before_learning_starts": 10_000,
        "store_buffer_in_checkpoints": False,
        "_model_config": {"fcnet_hiddens": [100], "own": "1e2"},
        rate: [[0, 1e-3], [1e5, 1e-4]],
    }
    assert repr({name: config[name] for name in expected}) == repr(expected)
    assert config.policies.keys() == {"a", "b"}
    assert config.get_evaluation_config_object().gamma == 0.5


def test_dqn_takes_a_range_of_n_steps_with_a_fragment_length():
    config = DQNConfig().training(n_step=[1, 3]).env_runners(rollout_fragment_length=4)
    config.validate()
    assert config.n_step == (1, 3)


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        (DQNConfig, "gamma", "high"),
        (DQNConfig, "double_q", "maybe"),
        (SACConfig, "n_step", [3, 1]),
        (old_dqn, "n_step", (1, 3)),
    ],
)
def test_a_value_that_cannot_be_meant_is_refused_by_name(config, name, value):
    with pytest.raises(ValueError, match=f"^{re.escape(name)} must be"):
        config().update_from_dict({name: value}).validate()
