"""The demo's DQN under RLlib, with our buffer and with our config, beside random play."""

from examples import demo, local_ray

import argparse
import time

import numpy as np
from matplotlib.figure import Figure

from .measure import PLOTS, in_two_processes, print_machine, print_table
from .setups import SETUPS, prioritized

SEEDS = range(5)


def curve(setup: str, seed: int, steps: int) -> np.ndarray:
    """Rows of (env steps, seconds, an agent's mean return)."""
    local_ray.start()
    algo = demo.with_settings(prioritized(setup, 50_000), seed).build_algo()
    points, start = [], time.perf_counter()
    while not points or points[-1][0] < steps:
        result = algo.train()
        # An iteration in which no episode ends keeps the figure before it.
        mean = result["env_runners"].get("episode_return_mean", np.nan) / 2
        mean = points[-1][2] if np.isnan(mean) else mean
        points.append((result["num_env_steps_sampled_lifetime"], time.perf_counter() - start, mean))
    algo.stop()
    return np.array(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=demo.STEPS)
    steps = parser.parse_args().steps
    print_machine()
    # The setups take turns, so that a machine whose speed drifts treats them alike.
    runs = in_two_processes(curve, [(setup, seed, steps) for seed in SEEDS for setup in SETUPS])
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels, random = figure.subplots(1, 2, sharey=True), list(map(demo.random_return, SEEDS))
    rows = [["random play", *random, float(np.mean(random)), None]]
    for index, setup in enumerate(SETUPS):
        points, color = np.array([runs[setup, seed, steps] for seed in SEEDS]), f"C{index}"
        style = ":" if setup == "our DQNConfig" else "-"  # By steps, it is near our buffer's line.
        for column, axes in enumerate(panels):
            x, y = points[..., column].T, points[..., 2].T
            axes.plot(x, y, color + style, linewidth=0.6, alpha=0.4)
            axes.plot(x.mean(1), y.mean(1), color + style, linewidth=2.5, label=setup)
        rows.append([setup, *points[:, -1, 2], points[..., 2].mean(), points[:, -1, 1].mean()])
    for axes in panels:
        axes.axhline(np.mean(random), color="grey", linestyle="--", label="random play")
    panels[0].set(xlabel="env steps", ylabel="an agent's mean return")
    panels[1].set(xlabel="seconds")
    panels[0].legend(frameon=False)
    figure.suptitle("Two-agent CartPole: five seeds each, and their mean")
    figure.savefig(PLOTS / "learning.png", dpi=110)
    seeds = (f"seed {seed}" for seed in SEEDS)
    print_table(["return at the end", *seeds, "mean over the run", "seconds"], rows)


if __name__ == "__main__":
    main()
