"""QMIX, VDN and independent DQN on simple_spread, beside random play. Two runs at a time."""

from examples import local_ray, qmix_spread

import itertools
import time

import numpy as np
from matplotlib.figure import Figure
from mpe2 import simple_spread_v4

from rllib_mabuffers import DQNConfig, QMIXConfig

from .measure import PLOTS, in_two_processes, print_machine, print_table

SEEDS, ITERATIONS = range(3), 20
METHODS = ["QMIX", "VDN", "independent DQN", "random play"]


def random_play(seed: int) -> list[float]:
    """The mean return of the last 100 episodes after each 1,000 steps, as RLlib reports it."""
    env, rng, returns = simple_spread_v4.parallel_env(), np.random.default_rng(seed), []
    env.reset(seed=seed)
    for _ in range(ITERATIONS * 40):
        env.reset()
        returns.append(0.0)
        while env.agents:
            returns[-1] += sum(env.step({a: rng.integers(5) for a in env.agents})[1].values())
    return [np.mean(returns[: 40 * (n + 1)][-100:]) for n in range(ITERATIONS)]


def run(method: str, seed: int) -> tuple[list[float], float]:
    """The team's return while it trains and explores, and the seconds that it took."""
    start = time.monotonic()
    if method == "random play":
        return random_play(seed), time.monotonic() - start
    local_ray.start()
    if method == "independent DQN":
        config = DQNConfig().training(dueling=False, td_error_loss_fn="mse")
    else:
        config = QMIXConfig().training(mixer=method.lower())
    algo = qmix_spread.with_settings(config, seed).build_algo()
    curve = [algo.train()["env_runners"]["episode_return_mean"] for _ in range(ITERATIONS)]
    algo.stop()
    return curve, time.monotonic() - start


def main() -> None:
    print_machine()
    runs = in_two_processes(run, itertools.product(METHODS, SEEDS))
    figure, rows = Figure(figsize=(8, 4.2), layout="constrained"), []
    axes, steps = figure.subplots(), 1000 * np.arange(1, ITERATIONS + 1)
    for index, method in enumerate(METHODS):
        curves, seconds = zip(*(runs[method, seed] for seed in SEEDS), strict=True)
        axes.plot(steps, np.transpose(curves), color=f"C{index}", linewidth=0.6, alpha=0.5)
        axes.plot(steps, np.mean(curves, 0), color=f"C{index}", linewidth=2, label=method)
        rows.append([method, *(float(curve[-1]) for curve in curves), max(seconds)])
    print_table(["return at the end", *(f"seed {s}" for s in SEEDS), "longest run, s"], rows)
    axes.set(xlabel="env steps", ylabel="the team's return, mean of 100 episodes")
    axes.set_title("simple_spread: three seeds each, and their mean")
    axes.legend()
    figure.savefig(PLOTS / "teams.png", dpi=110)


if __name__ == "__main__":
    main()
