"""How DQN and SAC learn under our configs, an earlier commit's, Stable-Baselines3 and RLlib."""

from examples import local_ray

import argparse
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import rllib_mabuffers

from . import trainers
from .measure import PLOTS, imported_commit, in_two_processes, print_machine, print_table

SEEDS, EPISODES = range(3), 10
TASKS = {
    "CartPole-v1": (functools.partial(trainers.cartpole, 1), 30_000, 2000),
    "Pendulum-v1": (trainers.pendulum, 6000, 400),
}
"""Each task's case, its env steps, and the steps between evaluations."""


def mean_return(env_id: str, act: Callable[[np.ndarray], Any]) -> float:
    """Of one episode in each of some envs, which always have the same seeds."""
    envs = gym.make_vec(env_id, EPISODES, "sync")
    observations, _ = envs.reset(seed=1000)
    total, running = 0.0, np.ones(EPISODES, bool)
    while running.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        total += rewards[running].sum()
        running &= ~(terminated | truncated)
    return total / EPISODES


def curve(env_id: str, method: str, seed: int, commit: str) -> np.ndarray:
    """Rows of (env steps, CPU seconds of training, the greedy return)."""
    local_ray.start()
    case, steps, period = TASKS[env_id]
    is_earlier = method == commit
    with imported_commit(commit) if is_earlier else contextlib.nullcontext(rllib_mabuffers) as own:
        make = case(own).trainers["ours" if is_earlier else method]
        first = make(seed)  # This one compiles the kernels.
        while first.steps <= trainers.WARM_UP:
            first.train()
        first.stop()
        trainer, points, seconds = make(seed), [], 0.0
        for goal in range(period, steps + 1, period):
            start = time.process_time()
            while trainer.steps < goal:
                trainer.train()
            seconds += time.process_time() - start
            points.append((trainer.steps, seconds, mean_return(env_id, trainer.greedy)))
        trainer.stop()
    return np.array(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the earlier commit")
    commit = parser.parse_args().commit
    print_machine()
    methods = ["ours", commit, trainers.SB3, "RLlib"]
    cases = [(env, m, seed, commit) for env, seed, m in itertools.product(TASKS, SEEDS, methods)]
    runs = in_two_processes(curve, cases)
    figure, rows = Figure(figsize=(10, 7), layout="constrained"), []
    for env_id, panels in zip(TASKS, figure.subplots(2, 2, sharey="row"), strict=True):
        for index, method in enumerate(methods):
            points = np.array([runs[env_id, method, seed, commit] for seed in SEEDS])
            for column, axes in enumerate(panels):
                x, y = points[..., column].T, points[..., 2].T
                axes.plot(x, y, f"C{index}", linewidth=0.6, alpha=0.4)
                axes.plot(x.mean(1), y.mean(1), f"C{index}", linewidth=2.5, label=method)
            returns = points[..., 2]
            rows.append([env_id, method, *returns.mean(1), returns.mean(), points[:, -1, 1].mean()])
        space = gym.make_vec(env_id, EPISODES, "sync").action_space
        space.seed(0)
        random = mean_return(env_id, lambda _, space=space: space.sample())
        rows.append([env_id, "random play", *[None] * len(SEEDS), random, None])
        for axes in panels:
            axes.axhline(random, color="grey", linestyle="--", label="random play")
        panels[0].set(xlabel="env steps", ylabel=f"greedy return on {env_id}")
        panels[1].set(xlabel="CPU seconds")
    panels[1].legend(frameon=False)
    figure.suptitle("DQN above and SAC below: three seeds each, and their mean")
    figure.savefig(PLOTS / "whole_runs.png", dpi=110)
    print_table(
        ["mean return over the run", "method", *(f"seed {s}" for s in SEEDS), "all", "CPU s"], rows
    )


if __name__ == "__main__":
    main()
