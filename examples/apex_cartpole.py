"""Ape-X in Tune: two learning rates on CartPole.

python -m examples.apex_cartpole
"""

from examples import local_ray

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ray import tune

import rllib_mabuffers
from rllib_mabuffers import ApexDQNConfig

RETURN = "env_runners/episode_return_mean"


def search(
    config: ApexDQNConfig, rates: Sequence[float], steps: int, directory: str | Path
) -> tune.ResultGrid:
    """One trial for each learning rate."""
    rllib_mabuffers.register()
    stop = {RETURN: 150, "num_env_steps_sampled_lifetime": steps}
    return tune.Tuner(
        "APEX",
        param_space=config.training(lr=tune.grid_search(rates)),
        run_config=tune.RunConfig(stop=stop, storage_path=str(directory), verbose=1),
    ).fit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=250_000, help="the most for each trial")
    steps = parser.parse_args().steps
    config = (
        ApexDQNConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=3)
        .training(
            optimizer={"num_replay_buffer_shards": 2},
            replay_buffer_config={"capacity": 20_000},
            num_steps_sampled_before_learning_starts=1000,
            target_network_update_freq=500,
            training_intensity=4,
        )
        .reporting(min_time_s_per_iteration=5)
    )
    local_ray.start(num_cpus=4)  # One trial at a time: a driver and three runners.
    with tempfile.TemporaryDirectory() as directory:
        best = search(config, [5e-4, 1e-3], steps, directory).get_best_result(RETURN, "max")
    print(
        f"lr {best.config['lr']}: return {best.metrics['env_runners']['episode_return_mean']:.0f}"
    )


if __name__ == "__main__":
    main()
