"""How QMIX learns on foraging and on simple_spread, beside its controls."""

from examples import local_ray, qmix_foraging

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mpe2 import simple_spread_v4

from rllib_mabuffers import DQNConfig, QMIXConfig

from .common.measure import in_two_processes
from .common.plots import draw_random_play, draw_seeds, plot
from .common.report import begin, print_table, some_of

SEEDS, LAST = range(3), 3
"""A run's result is the mean of its `LAST` evaluations."""
NOT_NORMALIZED, ONE_STEP = "QMIX, not normalized", "QMIX, one-step returns"


class Task(NamedTuple):
    title: str
    steps: int
    methods: dict[str, Callable[[], Any]]
    published: float | None = None


def spread(config: Any) -> Any:
    config.environment(simple_spread_v4.parallel_env)
    config.reporting(min_sample_timesteps_per_iteration=20_000)
    return config.evaluation(evaluation_interval=1, evaluation_duration=100)


def independent_dqn() -> Any:
    """QMIX's network and schedules, and as many of the agents' steps in as many updates."""
    like = QMIXConfig()
    layers = {name: own for name, own in like.model_config.items() if "fcnet" in name}
    config = DQNConfig().rl_module(model_config=layers).env_runners(rollout_fragment_length=25)
    return spread(config).training(
        **{name: like[name] for name in ("dueling", "td_error_loss_fn", "epsilon", "grad_clip")},
        n_step=3,
        train_batch_size=32 * 25 * 3,
        target_network_update_freq=50 * 25,
        replay_buffer_config={"capacity": like.replay_buffer_config["capacity"]},
    )


TASKS = {
    "spread": Task(
        "simple_spread",
        200_000,
        {
            "QMIX": lambda: spread(QMIXConfig()),
            "VDN": lambda: spread(QMIXConfig()).training(mixer="vdn"),
            "independent DQN": independent_dqn,
            NOT_NORMALIZED: lambda: spread(QMIXConfig()).training(normalize_values=False),
        },
    ),
    "foraging": Task(
        "Foraging-2s-8x8-2p-2f-coop-v3",
        qmix_foraging.STEPS,
        {
            "QMIX with memory": lambda: qmix_foraging.with_memory(qmix_foraging.foraging()),
            "QMIX": qmix_foraging.foraging,
            ONE_STEP: lambda: qmix_foraging.foraging().training(td_lambda=None),
        },
        published=1.0,
    ),
}


def seeds_of(method: str) -> range:
    """The controls that switch a default off have one seed."""
    return SEEDS[:1] if method in (NOT_NORMALIZED, ONE_STEP) else SEEDS


def random_play(task: Task) -> float:
    """The mean return of 1,000 episodes."""
    config = next(iter(task.methods.values()))().training(epsilon=1.0).debugging(seed=0)
    config.evaluation(evaluation_duration=1000, evaluation_config={"explore": True})
    config.reporting(metrics_num_episodes_for_smoothing=1000)
    algo = config.build_algo()
    result = algo.evaluate()["env_runners"]["episode_return_mean"]
    algo.stop()
    return float(result)


def run(kept: Path, name: str, method: str, seed: int) -> list[list[float]]:
    """For each iteration: the steps, greedy return, mean value and mean discounted return."""
    if (path := kept / f"{name} {method} {seed}.json").exists():
        return list(json.loads(path.read_text()))
    local_ray.start()
    task, rows = TASKS[name], list[list[float]]()
    algo = task.methods[method]().debugging(seed=seed).build_algo()
    while not rows or rows[-1][0] < task.steps:
        result = algo.train()
        team = result["learners"]["__all_modules__"]
        figures = (
            result["num_env_steps_sampled_lifetime"],
            result["evaluation"]["env_runners"]["episode_return_mean"],
            *(team.get(key, np.nan) for key in ("qf_mean", "discounted_return_mean")),
        )
        rows.append(list(map(float, figures)))
        print(
            f"{name}, {method}, seed {seed}: {figures[0]:,.0f} steps, {figures[1]:.2f}", flush=True
        )
    algo.stop()
    path.write_text(json.dumps(rows))
    return rows


def report(task: Task, runs: dict[str, np.ndarray], figure: Any) -> None:
    """`runs` has each method's rows, seed by seed."""
    axes, rows, random = figure.subplots(), [], random_play(task)
    for index, (method, own) in enumerate(runs.items()):
        draw_seeds(axes, own[..., 0], returns := own[..., 1], index, method)
        values = [None if np.isnan(mean) else mean for mean in own[:, -1, 2:].mean(0).tolist()]
        ends = returns[:, -LAST:].mean(1).tolist() + [None] * (len(SEEDS) - len(own))
        rows.append([method, *ends, *values])
    header = [task.title, *(f"seed {seed}" for seed in SEEDS), "mean value", "discounted return"]
    print_table(header, [*rows, ["random play", *[random] * len(SEEDS), None, None]])
    draw_random_play(axes, random)
    if task.published is not None:
        label = "Papoudakis et al., within 2 million steps"
        axes.axhline(task.published, color="black", linestyle="--", label=label)
    axes.set(xlabel="env steps", ylabel="greedy return of 100 episodes")
    low, high = axes.get_ylim()
    best = max(own[..., 1].max() for own in runs.values())
    margin = (best - random) / 20  # A run that collapses would flatten the others.
    axes.set_ylim(
        max(low, random - 10 * margin), min(high, max(best, task.published or best) + margin)
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)


def main() -> None:
    keep = {"type": Path, "default": None, "help": "a directory of finished runs, to go on from"}
    arguments = begin(__doc__, tasks=some_of(TASKS), keep=keep)
    with tempfile.TemporaryDirectory() as scratch:
        (kept := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        cases = [
            (kept, n, m, s) for n in arguments.tasks for m in TASKS[n].methods for s in seeds_of(m)
        ]
        found = in_two_processes(run, cases)
    local_ray.start()
    for name in arguments.tasks:
        task = TASKS[name]
        runs = {m: np.array([found[kept, name, m, s] for s in seeds_of(m)]) for m in task.methods}
        with plot(f"teams_{name}", (8, 4.2), f"{task.title}: each seed, and their mean") as figure:
            report(task, runs, figure)


if __name__ == "__main__":
    main()
