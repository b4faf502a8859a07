"""`rllib-mabuffers inspect`: a snapshot's summary as text, JSON or histograms."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from .inspection import Contents, inspect

_SPREADS = ("priorities", "rewards", "ages")
_FIGURES = ("min", "p05", "median", "mean", "p95", "max")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file that a buffer's save() wrote")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--plot", metavar="FILE.png", help="also draw histograms")


def run(args: argparse.Namespace) -> int:
    contents = inspect(args.path)
    if args.plot:
        _plot(contents, args.plot)
    if args.json:
        print(json.dumps(contents.summary, indent=2, default=repr))
    else:
        print("\n".join(map(escaped, _lines(contents.summary))))
    return 0


def escaped(text: str) -> str:
    """`text` with no character that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _size(count: int) -> str:
    return f"{count} B" if count < 1000 else str(tqdm.format_sizeof(count, "B"))


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{summary['class']}, format version {summary['format_version']}"
    if summary["policies"]:
        yield f"Fill {summary['fill']:.1%} of capacity {summary['capacity']:,}"
    if summary["frame_bytes"]:
        yield f"Frames, which all stacks share: {_size(summary['frame_bytes'])}"
    if not summary["policies"]:
        yield "It is empty."
    for name, policy in summary["policies"].items():
        yield ""
        yield f"{name}: {policy['rows']:,} rows, {_size(policy['bytes'])}"
        width = max(map(len, [*map(escaped, policy["columns"]), *_SPREADS]))
        for path, column in policy["columns"].items():
            kind = column["dtype"] + (str(column["shape"]) if column["shape"] else "")
            yield f"  {escaped(path):<{width}}  {kind:<22}{_size(column['bytes']):>10}"
        yield f"  {'':<{width}}" + "".join(f"{figure:>11}" for figure in _FIGURES)
        for spread in _SPREADS:
            if figures := policy.get(spread):
                values = (figures.get(figure) for figure in _FIGURES)
                numbers = "".join(f"{'-':>11}" if v is None else f"{v:>11.4g}" for v in values)
                odd = f"  ({figures['not_finite']:,} not finite)" if figures["not_finite"] else ""
                yield f"  {spread:<{width}}{numbers}{odd}"


def _plot(contents: Contents, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: install the 'plot' extra") from None
    count = max(1, len(contents.values))
    figure = Figure(figsize=(11, 2.6 * count), layout="constrained")
    grid = figure.subplots(count, len(_SPREADS), squeeze=False)
    for row, (name, values) in zip(grid, contents.values.items(), strict=False):
        for axes, spread in zip(row, _SPREADS, strict=True):
            shown = values.get(spread, np.empty(0))
            shown = shown[np.isfinite(shown)]
            axes.set_title(f"{escaped(name)}: {spread}", parse_math=False)
            if not len(shown):
                axes.text(0.5, 0.5, "none", ha="center")
                axes.set_axis_off()
            elif spread == "priorities" and shown.max() > 10 * shown.min() > 0:
                axes.hist(shown, np.geomspace(shown.min(), shown.max(), 41))
                axes.set_xscale("log")
            else:
                # One value alone is a thin bar, so that it does not look like a spread.
                margin = 0 if np.ptp(shown) > 1e-9 * abs(shown.max()) else 1 + abs(shown.max())
                axes.hist(shown, 41, (shown.min() - margin, shown.max() + margin))
        row[0].set_ylabel("count")
        row[-1].set_xlabel("steps added since")
    figure.savefig(path, dpi=110)
