"""The demo's three ways to run DQN, each for the same steps, beside random play."""

from examples import demo, local_ray

import numpy as np

from .common.measure import in_two_processes
from .common.plots import draw_random_play, draw_seeds, plot
from .common.report import begin, print_table

SEEDS = range(5)


def curve(setup: str, seed: int, steps: int, n_step: int) -> np.ndarray:
    local_ray.start()
    run = demo.Run(setup, seed, n_step)
    while run.steps < steps:
        run.train()
    run.algo.stop()
    return np.array(run.curve)


def main() -> None:
    args = begin(
        __doc__, steps={"type": int, "default": 16_000}, n_step={"type": int, "default": 3}
    )
    rest = args.steps, args.n_step
    # The setups take turns, so that a machine whose speed drifts treats them alike.
    runs = in_two_processes(curve, [(own, seed, *rest) for seed in SEEDS for own in demo.SETUPS])
    random = list(map(demo.random_return, SEEDS))
    rows = [["random play", *random, np.mean(random), None]]
    with plot(
        "learning", (10, 3.8), "Two-agent CartPole: five seeds each, and their mean"
    ) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for index, setup in enumerate(demo.SETUPS):
            points = np.array([runs[setup, seed, *rest] for seed in SEEDS])
            for column, axes in enumerate(panels):
                draw_seeds(axes, points[..., column], points[..., 2], index, setup)
            rows.append([setup, *points[:, -1, 2], points[..., 2].mean(), points[:, -1, 1].mean()])
        for axes in panels:
            draw_random_play(axes, np.mean(random))
        panels[0].set(xlabel="env steps", ylabel="an agent's mean return")
        panels[1].set(xlabel="CPU seconds")
        panels[1].legend(frameon=False)
    seeds = (f"seed {seed}" for seed in SEEDS)
    print_table(["return at the end", *seeds, "mean over the run", "CPU s"], rows)


if __name__ == "__main__":
    main()
