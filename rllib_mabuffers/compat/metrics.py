"""Workarounds for RLlib's metrics loggers."""

import copy
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import tree
from ray.rllib.utils import metrics as keys

from .versions import RAY

_LIFETIME_KEYS = {
    keys.NUM_AGENT_STEPS_SAMPLED: keys.NUM_AGENT_STEPS_SAMPLED_LIFETIME,
    keys.NUM_ENV_STEPS_SAMPLED: keys.NUM_ENV_STEPS_SAMPLED_LIFETIME,
    keys.NUM_EPISODES: keys.NUM_EPISODES_LIFETIME,
    keys.NUM_MODULE_STEPS_SAMPLED: keys.NUM_MODULE_STEPS_SAMPLED_LIFETIME,
}


def keep_only(stats: dict[str, Any], names: Container[str]) -> None:
    """In a logger's replay `stats`, drop the figures of agents and modules not among `names`.

    A logger never drops a key by itself, so it would grow with every agent and module.
    """
    for key, by_name in list(stats.items()):
        if isinstance(by_name, dict):
            stats[key] = {name: figure for name, figure in by_name.items() if name in names}
            if not stats[key]:  # RLlib takes an empty dict for a figure.
                del stats[key]


def aggregate_runners(logger: Any, reports: list[dict[str, Any]]) -> None:
    """Add the figures of runners that report at different times to an algorithm's `logger`.

    Before Ray 2.53, a runner's first report replaces the lifetime counts of those that reported
    before it. So there the new steps and episodes are added up here.
    """
    totals: dict[tuple[Any, ...], int] = {}
    for report in reports if RAY < (2, 53) else ():
        for name in _LIFETIME_KEYS.keys() & report.keys():
            for path, count in tree.flatten_with_path(report[name]):
                key = (keys.ENV_RUNNER_RESULTS, _LIFETIME_KEYS[name], *path)
                before = totals.get(key, logger.peek(key, default=0))
                totals[key] = int(np.nansum([before, count.peek() if len(count) else 0]))
    logger.aggregate(reports, key=keys.ENV_RUNNER_RESULTS)
    for key, total in totals.items():
        logger.set_value(key, total, reduce="sum")


def last_results(state: dict[str, Any], key: str) -> dict[str, dict[str, float]]:
    """The latest value of each figure under ``key/<module id>``, in the `state` of a logger."""
    found: dict[str, dict[str, float]] = {}
    for path, stats in state["stats"].items():
        first, *rest = path.split("--")
        values = stats.get("latest_merged") or stats.get("values")  # Ray 2.49 has only the latter.
        if first == key and len(rest) == 2 and isinstance(values, Sequence) and values:
            found.setdefault(rest[0], {})[rest[1]] = values[-1]
    return found


def detached(figures: Any) -> Any:
    """What a logger has reduced, in a form that stays right when the logger reduces again.

    Before Ray 2.53, reduced figures share their history with the logger, and lifetime sums are
    aggregated from that history. A runner in the driver's process would seem to take no steps.
    """
    return figures if RAY >= (2, 53) else copy.deepcopy(figures)


def forget_module(stats: dict[str, Any], module_id: Any) -> None:
    """Drop a removed module's figures from an algorithm's `stats`."""
    runners = stats.get(keys.ENV_RUNNER_RESULTS, {})
    by_module = [figures for key, figures in runners.items() if "module_" in key]
    for figures in [stats.get(keys.LEARNER_RESULTS), *by_module]:
        if isinstance(figures, dict) and len(figures) > 1:
            figures.pop(module_id, None)
