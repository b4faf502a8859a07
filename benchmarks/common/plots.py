"""The plots in the docs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

PLOTS = Path(__file__).parents[2] / "docs" / "plots"


@contextlib.contextmanager
def plot(name: str, size: tuple[float, float], title: str = "") -> Iterator[Figure]:
    """A figure to draw on, which then replaces the docs' plot of that name."""
    figure = Figure(figsize=size, layout="constrained")
    if title:
        figure.suptitle(title)
    yield figure
    figure.savefig(PLOTS / f"{name}.png", dpi=110)


def draw_seeds(axes: Any, x: np.ndarray, y: np.ndarray, index: int, label: str) -> None:
    """A thin line for each seed and a thick one for their mean. `x` and `y` have a row a seed."""
    axes.plot(x.T, y.T, f"C{index}", linewidth=0.6, alpha=0.4)
    axes.plot(x.mean(0), y.mean(0), f"C{index}", linewidth=2, label=label)


def draw_random_play(axes: Any, value: float) -> None:
    axes.axhline(value, color="grey", linestyle="--", label="random play")
