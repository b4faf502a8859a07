"""How DQN and SAC learn under our configs, Stable-Baselines3 and RLlib."""

from examples import local_ray

import time

import numpy as np

from .common import trainers
from .common.measure import in_two_processes
from .common.plots import draw_random_play, draw_seeds, plot
from .common.report import begin, print_table
from .common.returns import mean_return

SEEDS, METHODS = range(3), ("ours", trainers.SB3, "RLlib")
EPISODES, STARTS = 10, 1000
"""An evaluation's episodes, and the seed of their starts."""
TASKS = {
    "CartPole-v1": (trainers.cartpole(1), 30_000, 2000),
    "Pendulum-v1": (trainers.pendulum(), 6000, 400),
}
"""Each task's case, its env steps, and the steps between evaluations."""


def curve(env: str, method: str, seed: int) -> np.ndarray:
    """Rows of (env steps, CPU seconds of training, the greedy return)."""
    local_ray.start()
    case, steps, period = TASKS[env]
    first = case.trainers[method](seed)  # This one compiles the kernels.
    while first.steps <= trainers.WARM_UP:
        first.train()
    first.stop()
    trainer, points, seconds = case.trainers[method](seed), [], 0.0
    for goal in range(period, steps + 1, period):
        start = time.process_time()
        while trainer.steps < goal:
            trainer.train()
        seconds += time.process_time() - start
        points.append((trainer.steps, seconds, mean_return(env, EPISODES, STARTS, trainer.greedy)))
    trainer.stop()
    return np.array(points)


def main() -> None:
    begin(__doc__)
    cases = [(env, method, seed) for env in TASKS for seed in SEEDS for method in METHODS]
    runs, rows = in_two_processes(curve, cases), []
    title = "DQN above and SAC below: three seeds each, and their mean"
    with plot("whole_runs", (10, 6), title) as figure:
        for env, panels in zip(TASKS, figure.subplots(2, 2, sharey="row"), strict=True):
            for index, method in enumerate(METHODS):
                points = np.array([runs[env, method, seed] for seed in SEEDS])
                returns, seconds = points[..., 2], points[:, -1, 1].mean()
                for column, axes in enumerate(panels):
                    draw_seeds(axes, points[..., column], returns, index, method)
                rows.append([env, method, *returns.mean(1), returns.mean(), seconds])
            random = mean_return(env, EPISODES, STARTS)
            rows.append([env, "random play", *[None] * len(SEEDS), random, None])
            for axes in panels:
                draw_random_play(axes, random)
            panels[0].set(xlabel="env steps", ylabel=f"greedy return on {env}")
            panels[1].set(xlabel="CPU seconds")
        panels[1].legend(frameon=False)
    seeds = (f"seed {seed}" for seed in SEEDS)
    print_table(["mean return over the run", "method", *seeds, "all", "CPU s"], rows)


if __name__ == "__main__":
    main()
