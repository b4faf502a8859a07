"""Puts a buffer's figures into training results, where Tune's loggers find them."""

from collections.abc import Mapping
from typing import Any

from ray.rllib.utils.metrics import REPLAY_BUFFER_RESULTS

_SHOWN = (
    "fill",
    "num_entries",
    "est_size_bytes",
    "mean_sample_age",
    "dropped_updates",
    "priority_",
)


def report_replay(results: dict[str, Any], stats: Mapping[str, Any]) -> None:
    """Add the figures of each policy that has rows under ``replay_buffer/policies/<id>``."""
    shown = results.setdefault(REPLAY_BUFFER_RESULTS, {})
    if "fill" in stats:
        shown["fill"] = stats["fill"]
    shown["policies"] = {
        key.removeprefix("policy_"): {
            name.replace("est_size_", ""): value
            for name, value in figures.items()
            if name.startswith(_SHOWN)
        }
        for key, figures in stats.items()
        if key.startswith("policy_") and figures["num_entries"]
    }
