"""The picture that `rllib-mabuffers inspect --plot` draws."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import Array
from .inspection import Contents

_COLUMNS = 4
_AXES = {
    "ages": "steps added since",
    "lengths": "steps in an episode",
    "returns": "an episode's rewards",
}
Panel = Callable[[Any], None]


def plot(contents: Contents, path: str, escaped: Callable[[str], str]) -> None:
    """Panels for each policy. One that would show nothing, or only a single value, is left out."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: install the 'plot' extra") from None
    panels = {
        escaped(f"{name}: {title}"): panel
        for name, policy in contents.summary["policies"].items()
        for title, panel in _panels(policy, contents.values[name], escaped).items()
    }
    columns = max(1, min(_COLUMNS, len(panels)))
    rows = max(1, -(-len(panels) // columns))
    figure = Figure(figsize=(3.6 * columns, 2.6 * rows), layout="constrained")
    for index, (title, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set_title(title, parse_math=False, fontsize="medium")
        panel(axes)
    if not panels:
        figure.suptitle("There is nothing to show.")
    figure.savefig(path, dpi=110)


def _panels(
    policy: dict[str, Any], values: dict[str, Array], escaped: Callable[[str], str]
) -> dict[str, Panel]:
    bars = {
        "not finite": {escaped(path): own["count"] for path, own in policy["non_finite"].items()},
        "endings": {name: policy.get(name, 0) for name in ("terminated", "truncated")},
        "highest priorities": {
            f"episode {row['episode']}, step {row['step']}"
            if {"episode", "step"} <= row.keys()
            else f"row {row['row']}": row["priority"]
            for row in policy["highest_priorities"]
        },
    } | policy.get("action_counts", {})
    panels: dict[str, Panel] = {
        title: functools.partial(_bars, own) for title, own in bars.items() if any(own.values())
    }
    for name, own in values.items():
        shown = own[np.isfinite(own)].astype(np.float64)
        if name not in panels and len(shown) and np.ptp(shown) > 1e-9 * abs(shown).max():
            panels[name] = functools.partial(_histogram, name, shown)
    return panels


def _bars(lengths: dict[str, float], axes: Any) -> None:
    axes.barh(range(len(lengths)), list(lengths.values()))
    axes.set_yticks(range(len(lengths)), list(lengths), parse_math=False)
    axes.invert_yaxis()


def _histogram(name: str, values: Array, axes: Any) -> None:
    if name == "priorities" and values.max() > 10 * values.min() > 0:
        axes.hist(values, np.geomspace(values.min(), values.max(), 41))
        axes.set_xscale("log")
    else:
        axes.hist(values, 41)
    axes.set(xlabel=_AXES.get(name), ylabel="count")
