"""Workarounds for RLlib's metrics loggers."""

import copy
from collections.abc import Container
from typing import Any

from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS

from .versions import RAY


def keep_only(stats: dict[str, Any], names: Container[str]) -> None:
    """In a logger's replay `stats`, drop the figures of agents and modules not among `names`.

    A logger never drops a key by itself, so it would grow with every agent and module.
    """
    for key, by_name in list(stats.items()):
        if isinstance(by_name, dict):
            stats[key] = {name: figure for name, figure in by_name.items() if name in names}
            if not stats[key]:  # RLlib takes an empty dict for a figure.
                del stats[key]


def detached(figures: Any) -> Any:
    """What a logger has reduced, in a form that stays right when the logger reduces again.

    Before Ray 2.53, reduced figures share their history with the logger, and lifetime sums are
    aggregated from that history. A runner in the driver's process would seem to take no steps.
    """
    return figures if RAY >= (2, 53) else copy.deepcopy(figures)


def successor(logger: Any, kind: type) -> Any:
    """A logger of the subclass `kind` that takes over the figures and settings of `logger`.

    It is not constructed, because the constructor's arguments changed in Ray 2.53.
    """
    heir: Any = object.__new__(kind)
    vars(heir).update(vars(logger))
    return heir


def forget_module(stats: dict[str, Any], module_id: Any) -> None:
    """Drop a removed module's figures from an algorithm's `stats`."""
    runners = stats.get(ENV_RUNNER_RESULTS, {})
    by_module = [figures for key, figures in runners.items() if "module_" in key]
    for figures in [stats.get(LEARNER_RESULTS), *by_module]:
        if isinstance(figures, dict) and len(figures) > 1:
            figures.pop(module_id, None)
