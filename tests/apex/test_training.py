"""Ape-X on real Ray."""

from examples import apex_cartpole

import numpy as np
import pytest
import torch

from benchmarks.common.apex import steps
from rllib_mabuffers import ApexDQN, ApexDQNConfig
from tests.apex.helpers import small, train_until, two_agents
from tests.helpers import assert_same

pytestmark = pytest.mark.usefixtures("ray_running")


@pytest.mark.slow
def test_multi_agent_training_restores_onto_another_number_of_shards(tmp_path):
    def build(shards):
        config = two_agents(small(shards=shards))
        return config.training(store_buffer_in_checkpoints=True, training_intensity=3).build_algo()

    threads, first = torch.get_num_threads(), build(2)
    result = train_until(first, lambda result: steps(result)[0] >= 400)
    sampled, trained = steps(result)
    assert -32 <= 3 * (sampled - 100) - trained <= 2 * 32 + 3 * 2 * 20
    assert result["learners"]["p1"]["num_target_updates"] == trained // 320
    assert torch.get_num_threads() == threads
    weights = first.learner_group.get_weights()["p0"]
    served = first.get_module("p0").get_state()
    assert_same(served, {name: weights[name] for name in served})
    first.save_to_path(tmp_path)
    held = first.local_replay_buffer.stats(debug=True)
    first.stop()

    second = build(1)
    second.restore_from_path(tmp_path)
    restored = second.local_replay_buffer.stats(debug=True)
    assert restored["num_entries"] == held["num_entries"] > 400
    for policy in ("policy_p0", "policy_p1"):
        most = max(held[f"shard_{i}"][policy]["priority_max"] for i in range(2))
        assert restored["shard_0"][policy]["priority_max"] == most
    assert steps(second.train())[1] > trained  # It does not wait for the shards to fill.

    # The learner's errors reach the shards.
    second._prefetcher.drain()
    replay = second.local_replay_buffer
    ids = replay.sample(50_000)["p0"]["batch_indexes"]
    replay.update_priorities({"p0": (ids, np.full(len(ids), 1e6))})
    before = replay.stats(debug=True)["shard_0"]["policy_p0"]["priority_mean"]
    second.train()
    second._prefetcher.drain()
    after = replay.stats(debug=True)["shard_0"]["policy_p0"]
    assert after["priority_mean"] * after["num_entries"] < 0.9 * before * len(set(ids))
    second.stop()


def test_a_request_that_the_cluster_cannot_meet_is_reported(caplog):
    config = small(runners=100).resources(resource_timeout_s=0.2)
    with pytest.raises(ValueError, match=r"needs these resources: 100 CPU\. The cluster has 8 CPU"):
        config.build_algo()
    ApexDQN.default_resource_request(config.to_dict())
    assert "needs these resources: 101 CPU" in caplog.text


def test_the_defaults_fit_a_laptop():
    request = ApexDQN.default_resource_request(ApexDQNConfig().environment("CartPole-v1").to_dict())
    assert request.required_resources == {"CPU": 3}


@pytest.mark.slow
def test_the_tune_example_runs(tmp_path):
    config = small(runners=1, type="MultiAgentReplayBuffer")
    (result,) = apex_cartpole.search(config, [1e-3], 300, tmp_path)
    assert result.error is None
    assert steps(result.metrics)[1] > 0
