"""The league example against a random legal player, beside a random player in its place."""

from examples import league, local_ray

import tempfile
import time
from pathlib import Path

from matplotlib.figure import Figure

from .measure import PLOTS, print_machine, print_table

SEEDS, ITERATIONS, GAMES = range(3), 24, 400


def run(seed: int) -> list[tuple[float, float, float, float]]:
    """(moves, seconds, share won, share lost) after each iteration. Games differ each time."""
    start, curve = time.monotonic(), []
    with tempfile.TemporaryDirectory() as directory:
        for algo, result in league.train(Path(directory), ITERATIONS, seed):
            player = league.greedy(algo.get_module("main"))
            shares = league.against_random(player, GAMES, seed=1000 * seed + algo.iteration)
            curve.append(
                (result["num_env_steps_sampled_lifetime"], time.monotonic() - start, *shares)
            )
    return curve


def main() -> None:
    print_machine()
    local_ray.start()
    curves = {f"league, seed {seed}": run(seed) for seed in SEEDS}
    control = league.against_random(league.random_move, 10 * GAMES)
    rows = [
        [name, next((s for _, s, won, _ in curve if won >= 0.8), None), *curve[-1][1:]]
        for name, curve in curves.items()
    ]
    header = [
        "player",
        "seconds until 80% won",
        "seconds in all",
        "won at the end",
        "lost at the end",
    ]
    print_table(header, [*rows, ["random", None, None, *control]])

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for index, (axes, name) in enumerate(zip(figure.subplots(1, 2), ("won", "lost"), strict=True)):
        for label, curve in curves.items():
            axes.plot([p[0] for p in curve], [100 * p[2 + index] for p in curve], label=label)
        axes.axhline(100 * control[index], color="gray", linestyle="--", label="random play")
        axes.set(xlabel="moves played in training", ylabel=f"% of games {name}", ylim=(0, 100))
    axes.legend()
    figure.suptitle("Tic-tac-toe against a random legal player, moving first in half of the games")
    figure.savefig(PLOTS / "league.png", dpi=110)


if __name__ == "__main__":
    main()
