"""Action masks in DQN and Ape-X."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.schedules.scheduler import Scheduler
from ray.rllib.utils.spaces.space_utils import batch as stacked
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rllib_mabuffers import ApexDQNConfig, DQNConfig
from rllib_mabuffers.algorithms.apex_priorities import Critic
from rllib_mabuffers.compat.learners import take_td_errors

from ..apex.helpers import small
from ..batches.helpers import P
from .helpers import MASK, SPACE, Strict, brief, trained

SMALL = {"fcnet_hiddens": [8], "head_fcnet_hiddens": []}
HEADS = [
    {"double_q": double, "dueling": dueling, "num_atoms": atoms}
    for double in (False, True)
    for dueling in (False, True)
    for atoms in (1, 4)
]


def assert_learns(result):
    assert np.isfinite(result["learners"][P]["total_loss"])
    assert result["env_runners"]["episode_len_mean"] == 5


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize("epsilon", [0.0, 1.0])
@pytest.mark.parametrize(
    ("head", "model"),
    [
        ({}, {}),
        ({"num_atoms": 4}, {}),
        ({"double_q": False, "dueling": False}, {"head_fcnet_kernel_initializer": "zeros_"}),
        ({}, {"use_lstm": True, "max_seq_len": 4, "lstm_cell_size": 8}),
    ],
)
def test_dqn_takes_no_illegal_action(epsilon, head, model):
    config = brief(DQNConfig(), Strict).training(epsilon=epsilon, **head)
    config.env_runners(num_envs_per_env_runner=2).rl_module(model_config=SMALL | model)
    config.evaluation(evaluation_interval=1, evaluation_duration=3)
    with trained(config, 2) as (algo, result):
        assert_learns(result)
        assert result["evaluation"]["env_runners"]["episode_len_mean"] == 5
        assert all(np.isfinite(w).all() for w in algo.learner_group.get_weights()[P].values())


@pytest.mark.usefixtures("ray_running")
def test_apex_takes_no_illegal_action():
    with trained(small().environment(Strict)) as (algo, _):
        for epsilon in (0.0, 1.0):
            algo.env_runner._epsilon = Scheduler(epsilon)
            assert_learns(algo.train())


def learner_of(config, space=SPACE, **model):
    config.environment(observation_space=space, action_space=spaces.Discrete(4))
    config.rl_module(model_config=SMALL | model)
    return config.build_learner_group(spaces={P: (space, spaces.Discrete(4))})._learner


def transitions(next_mask):
    SPACE.seed(0)
    obs, new_obs = (stacked([SPACE.sample() for _ in range(16)]) for _ in range(2))
    obs["action_mask"][:], new_obs["action_mask"][:] = [1, 1, 0, 0], next_mask
    ones = np.ones(16, np.float32)
    return {"obs": obs, "new_obs": new_obs, "actions": np.arange(16) % 2, "rewards": ones} | {
        "terminateds": ones == 0, "weights": ones, "n_step": ones,
    }  # fmt: skip


@torch.no_grad()
def errors_of(learner, rows):
    batch = convert_to_torch_tensor({P: rows})
    learner.compute_losses(fwd_out=learner.module.forward_train(batch), batch=batch)
    return take_td_errors([learner.metrics.reduce()])[P]


@pytest.mark.parametrize("config", [DQNConfig, ApexDQNConfig])
@pytest.mark.parametrize("head", HEADS, ids=str)
def test_no_masked_actions_value_reaches_a_target(config, head):
    learner = learner_of(config().training(v_min=-3, v_max=3, **head))
    module, rows = learner.module[P], transitions([1, 0, 1, 0])
    critic = Critic(module, 1, 0.9, False, torch.device("cpu"))
    before = errors_of(learner, rows), critic.of_transitions(rows)
    for network in (module.af, module._target_af):
        *_, bias = network.parameters()
        bias.data[-1] = 1e4  # The last action is now worth the most that it can be.
    np.testing.assert_array_equal(errors_of(learner, rows), before[0])
    np.testing.assert_array_equal(critic.of_transitions(rows), before[1])
    assert (errors_of(learner, transitions([1, 0, 1, 1])) != before[0]).all()


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_a_mask_of_zeros_has_the_value_zero(head):
    learner = learner_of(DQNConfig().training(v_min=-2, v_max=4, **head))
    stuck = transitions(0)
    ended = transitions(1) | {"terminateds": np.ones(16, bool)}
    np.testing.assert_allclose(errors_of(learner, stuck), errors_of(learner, ended), rtol=1e-6)
    batch = {"obs": convert_to_torch_tensor(stuck["new_obs"])}
    assert (learner.module[P].compute_q_values(batch)["qf_preds"] == 0).all()
    assert learner.module[P].forward_exploration(batch, t=0)["actions"].shape == (16,)
    learner.update(batch=MultiAgentBatch({P: SampleBatch(stuck)}, 16))
    assert all(weights.grad.isfinite().all() for weights in learner.module[P].af.parameters())


def test_random_actions_are_even_among_the_legal_ones():
    module = learner_of(DQNConfig().training(epsilon=1.0)).module[P]
    obs = stacked([SPACE.sample() | {"action_mask": np.array([1, 0, 1, 1])}] * 3000)
    torch.manual_seed(0)
    actions = module.forward_exploration({"obs": convert_to_torch_tensor(obs)}, t=0)["actions"]
    assert np.bincount(actions) == pytest.approx([1000, 0, 1000, 1000], rel=0.1)


@pytest.mark.parametrize(
    ("members", "obs", "seen"),
    [
        ({"observation": spaces.Box(0, 9, (1, 2, 1), np.int8)}, [[[[4], [5]]]], [4, 5]),
        ({"a": spaces.Discrete(3, start=1), "state": spaces.Discrete(2)}, [2, 1], [0, 1, 0, 0, 1]),
        (
            {"a": spaces.Tuple([spaces.MultiDiscrete([2, 2]), spaces.Box(0, 9, ())])},
            [(np.array([1, 0]), np.float32(7))],
            [0, 1, 1, 0, 7],
        ),
    ],
)
def test_the_network_sees_all_other_members(members, obs, seen):
    module = learner_of(DQNConfig(), spaces.Dict(action_mask=MASK, **members)).module[P]
    given = {
        n: o if isinstance(o, tuple) else np.array(o) for n, o in zip(members, obs, strict=True)
    }
    batch = convert_to_torch_tensor(stacked([given | {"action_mask": np.ones(4)}]))
    assert module.catalog.network_input(batch).tolist() == [seen]
    assert module.forward_inference({"obs": batch})["actions"].shape == (1,)


@pytest.mark.parametrize(
    ("shape", "model"), [((42, 42, 1), {}), ((3, 3, 2), {"conv_filters": [[4, 2, 1]]})]
)
def test_an_image_gets_convolutions(shape, model):
    space = spaces.Dict(action_mask=MASK, observation=spaces.Box(0, 255, shape, np.uint8))
    module = learner_of(DQNConfig(), space, **model).module[P]
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in module.modules())
    batch = {"obs": convert_to_torch_tensor(stacked([space.sample()]))}
    assert module.compute_q_values(batch)["qf_preds"].shape == (1, 4)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"action_mask": spaces.MultiBinary(3), "obs": MASK}, "one entry for each action"),
        ({"action_mask": MASK}, "besides action_mask, which"),
    ],
)
def test_an_observation_that_cannot_work_is_refused(members, message):
    with pytest.raises(ValueError, match=message):
        learner_of(DQNConfig(), spaces.Dict(members))


class OwnModule(DefaultDQNTorchRLModule):
    def setup(self):
        self.catalog = DQNCatalog(SPACE["state"], self.action_space, self.model_config)
        super().setup()

    def _qf_forward_helper(self, batch, encoder, head):
        return super()._qf_forward_helper({"obs": batch["obs"]["state"]}, encoder, head)


def test_a_module_of_the_users_is_left_as_it_is():
    config = DQNConfig().rl_module(rl_module_spec=RLModuleSpec(OwnModule))
    module = learner_of(config).module[P]
    batch = {"obs": convert_to_torch_tensor(transitions(1)["obs"])}
    assert type(module) is OwnModule
    assert module.compute_q_values(batch)["qf_preds"].isfinite().all()


@pytest.mark.usefixtures("ray_running")
def test_rllibs_masked_env_trains_and_its_module_loads_by_itself(tmp_path):
    # The env's masks are random, and it fails by itself on one of all zeros.
    env = {"action_space": spaces.Discrete(40), "observation_space": spaces.Box(-1, 1, (3,))}
    config = brief(DQNConfig(), ActionMaskEnv).environment(env_config=env)
    with trained(config.rl_module(model_config=SMALL)) as (algo, result):
        assert np.isfinite(result["learners"][P]["total_loss"])
        algo.get_module().save_to_path(tmp_path)
    obs = {"action_mask": torch.eye(40), "observations": torch.zeros(40, 3)}
    actions = RLModule.from_checkpoint(tmp_path).forward_inference({"obs": obs})["actions"]
    assert actions.tolist() == list(range(40))
