"""Training goes on when a runner, a shard or a whole node is lost."""

import logging
import os
import signal

import pytest
import ray
from ray.cluster_utils import Cluster

from benchmarks.common.apex import steps
from tests.apex.helpers import small, train_until

MEMORY = {"object_store_memory": 100 * 2**20}


@pytest.fixture
def cluster():
    ray.shutdown()
    nodes = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False, **MEMORY})
    try:
        ray.init(address=nodes.address, logging_level=logging.ERROR)
        nodes.add_node(num_cpus=1, **MEMORY)  # Only now, or Ray 2.49 may put the driver on it.
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


def place(_):
    return ray.get_runtime_context().get_node_id(), os.getpid()


@pytest.mark.slow
def test_training_outlives_a_runner_a_shard_and_a_node(cluster):
    config = small(runners=2, shards=2, replay_buffer_shards_colocated_with_driver=False)
    algorithm = config.build_algo()
    group, replay = algorithm.env_runner_group, algorithm.local_replay_buffer

    def goes_on(condition):
        """Train until `condition` holds, and see both sides advance from there."""
        before = steps(train_until(algorithm, condition))
        result = train_until(algorithm, lambda result: steps(result)[1] >= before[1] + 200)
        assert steps(result)[0] > before[0]
        return result

    def shard_places():
        return ray.get([shard.__ray_call__.remote(place) for shard in replay.shards])

    def all_fed(_):
        stats = replay.stats()
        return all("policy_default_policy" in stats.get(f"shard_{i}", {}) for i in range(2))

    def all_sample_with_new_weights(_):
        versions = group.foreach_env_runner(
            lambda runner: runner._replay is not None and runner._weights_seq_no,
            local_env_runner=False,
        )
        return len(versions) == 2 and min(versions) > 1

    sampled, trained = steps(goes_on(all_sample_with_new_weights))
    assert -32 <= sampled - 100 - trained <= 2 * 32 + 3 * 2 * 20

    _, pid = group.foreach_env_runner(place, local_env_runner=False)[0]
    os.kill(pid, signal.SIGKILL)
    goes_on(lambda result: result["fault_tolerance"]["num_remote_worker_restarts"] >= 1)
    goes_on(all_sample_with_new_weights)

    (other,) = cluster.worker_nodes
    assert {node for node, _ in shard_places()} == {cluster.head_node.node_id, other.node_id}
    os.kill(next(pid for node, pid in shard_places() if node != other.node_id), signal.SIGKILL)
    result = goes_on(lambda result: result["replay_buffer"]["shard_restarts"] == 1)
    assert result["replay_buffer"]["lost_items"] > 0
    goes_on(all_fed)

    # The node takes a runner with it, for which there is no other room, and its shards.
    lost = sum(node == other.node_id for node, _ in shard_places())
    cluster.remove_node(other)
    goes_on(
        lambda result: (
            result["replay_buffer"]["shard_restarts"] >= 1 + lost
            and result["fault_tolerance"]["num_healthy_workers"] == 1
        )
    )
    goes_on(all_fed)
    algorithm.stop()
