"""The league example against a random legal player, beside a random player in its place."""

from examples import league, local_ray

import tempfile
from pathlib import Path

import numpy as np

from .common.measure import in_two_processes
from .common.plots import draw_random_play, draw_seeds, plot
from .common.report import begin, print_table

SEEDS, ITERATIONS, GAMES = range(3), 24, 400


def run(seed: int) -> list[tuple[float, float, float]]:
    """(moves, share won, share lost) after each iteration. Games differ each time."""
    local_ray.start()
    curve = []
    with tempfile.TemporaryDirectory() as directory:
        for algo, result in league.train(Path(directory), ITERATIONS, seed):
            player = league.greedy(algo.get_module("main"))
            shares = league.against_random(player, GAMES, seed=1000 * seed + algo.iteration)
            curve.append((result["num_env_steps_sampled_lifetime"], *shares))
    return curve


def main() -> None:
    begin(__doc__)
    points = np.array(list(in_two_processes(run, [(seed,) for seed in SEEDS]).values()))
    control = league.against_random(league.random_move, 10 * GAMES)
    rows = [
        [f"league, seed {seed}", next(iter(own[own[:, 1] >= 0.8, 0]), "never"), *own[-1, 1:]]
        for seed, own in zip(SEEDS, points, strict=True)
    ]
    header = ["player", "moves until it wins 80%", "won at the end", "lost at the end"]
    print_table(header, [*rows, ["random", None, *control]])
    title = "Tic-tac-toe against a random legal player, moving first in half of the games"
    with plot("league", (10, 3.6), title) as figure:
        for index, (axes, name) in enumerate(
            zip(figure.subplots(1, 2), ("won", "lost"), strict=True)
        ):
            draw_seeds(axes, points[..., 0], 100 * points[..., 1 + index], 0, "the league")
            draw_random_play(axes, 100 * control[index])
            axes.set(xlabel="moves played in training", ylabel=f"% of games {name}", ylim=(0, 100))
        axes.legend(frameon=False)


if __name__ == "__main__":
    main()
