"""DQN's return on two-agent CartPole against env steps and wall time: ours and RLlib's."""

from examples import local_ray

import argparse
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from .measure import PLOTS, print_machine, print_table
from .setups import multi_agent_cartpole

SEEDS = (0, 1, 2)


def curve(setup: str, seed: int, steps: int) -> np.ndarray:
    """Rows of (env steps, seconds, mean return of both agents together)."""
    algo = (
        multi_agent_cartpole(setup, 2, 50_000)
        .env_runners(rollout_fragment_length=8)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64]))
        .training(
            n_step=3,
            lr=0.002,
            train_batch_size=128,
            target_network_update_freq=200,
            epsilon=[(0, 1.0), (3000, 0.05)],
        )
        .reporting(min_sample_timesteps_per_iteration=400, metrics_num_episodes_for_smoothing=20)
        .debugging(seed=seed)
        .build_algo()
    )
    points, start = [(0, 0.0, np.nan)], time.perf_counter()
    while points[-1][0] < steps:
        runners = algo.train()["env_runners"]
        mean = runners.get("episode_return_mean", np.nan)
        points.append(
            (runners["num_env_steps_sampled_lifetime"], time.perf_counter() - start, mean)
        )
    algo.stop()
    return np.array(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    print_machine()
    local_ray.start()
    torch.set_num_threads(1)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels, rows = figure.subplots(1, 2, sharey=True), []
    for seed in SEEDS:
        for color, setup in (("C1", "RLlib"), ("C0", "our DQNConfig")):
            points = curve(setup, seed, steps)
            for column, axes in enumerate(panels):
                axes.plot(points[:, column], points[:, 2], color, label=None if seed else setup)
            rows.append([setup, seed, points[-1, 1], np.nanmean(points[:, 2]), points[-1, 2]])
    panels[0].set(xlabel="env steps", ylabel="mean return of the last 20 episodes")
    panels[1].set(xlabel="seconds")
    panels[0].legend(frameon=False)
    figure.savefig(PLOTS / "learning.png", dpi=110)
    print_table(["", "seed", "seconds", "return, whole run", "return, end"], sorted(rows))


if __name__ == "__main__":
    main()
