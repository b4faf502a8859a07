import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn.dqn_torch_policy import DQNTorchPolicy, build_q_losses
from ray.rllib.policy.policy import PolicySpec

from rllib_mabuffers import DQNConfig, MultiAgentPrioritizedReplayBuffer, SACConfig

from .helpers import Counting, brief, old_stack, trained

pytestmark = pytest.mark.usefixtures("ray_running")


def echo_loss(policy, model, dist_class, train_batch):
    """Reports each row's reward as its TD error."""
    loss = build_q_losses(policy, model, dist_class, train_batch)
    model.tower_stats["td_error"] = torch.as_tensor(train_batch["rewards"])
    return loss


EchoPolicy = DQNTorchPolicy.with_updates(name="EchoPolicy", loss_fn=echo_loss)


@pytest.mark.parametrize(
    ("mode", "shared"), [("independent", False), ("lockstep", False), ("lockstep", True)]
)
def test_every_error_lands_on_its_own_slice(mode, shared):
    sizes = set()

    def note_sizes(batch, *_):
        sizes.update(len(rows) for rows in batch.policy_batches.values())
        return batch

    buffer = {"replay_sequence_length": "4", "replay_mode": mode, "alpha": 0, "eps": 0}
    config = (
        old_stack(brief(DQNConfig(), Counting, **buffer))
        .multi_agent(
            policies={f"p{i}": PolicySpec(EchoPolicy) for i in range(2 - shared)},
            policy_mapping_fn=lambda agent, *_, **__: f"p{0 if shared else agent}",
        )
        .training(before_learn_on_batch=note_sizes)
    )
    assert config.get_rollout_fragment_length() == 4
    with trained(config, 2) as (algo, result):
        buffer = algo.local_replay_buffer
    assert sizes == {64 if shared else 32}
    assert result["replay_buffer"]["policies"]
    batch, priorities = buffer.sample(500)["p0"], buffer.priorities("p0")
    lengths = set()
    for item in range(6):
        rewards = np.unique(batch["rewards"][batch["batch_indexes"] == item])
        assert rewards.min() <= priorities[item] <= rewards.max()
        lengths.add(len(rewards))
    assert max(lengths) == 4


@pytest.mark.parametrize(
    ("config", "env"), [(DQNConfig, "CartPole-v1"), (SACConfig, "Pendulum-v1")]
)
def test_the_default_buffer_and_its_checkpoints(config, env, tmp_path):
    config = old_stack(brief(config(), env)).training(store_buffer_in_checkpoints=True)
    with trained(config) as (algo, result):
        algo.save(str(tmp_path))
    assert type(algo.local_replay_buffer) is MultiAgentPrioritizedReplayBuffer
    assert result["num_env_steps_trained"] == 32 * 10
    restored = Algorithm.from_checkpoint(str(tmp_path))
    restored.stop()
    assert restored.local_replay_buffer.get_state() == algo.local_replay_buffer.get_state()


def test_the_mix_in_trains_without_more_options():
    config = old_stack(brief(DQNConfig(), "CartPole-v1", type="MultiAgentMixInReplayBuffer"))
    with trained(config) as (_, result):
        assert result["num_env_steps_trained"] == 32 * 10


def test_prioritized_sequences_are_refused():
    with pytest.raises(ValueError, match="padded sequences"):
        old_stack(brief(DQNConfig(), "CartPole-v1", storage_unit="sequences")).validate()
