"""`rllib-mabuffers inspect`: a snapshot's summary as text, JSON or histograms."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from .inspect_plot import plot
from .inspection import Contents, inspect

_FIGURES = ("min", "p05", "median", "mean", "p95", "max")
_MOST_AGENTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file that a buffer's save() wrote")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--plot", metavar="FILE.png", help="also draw histograms")


def run(args: argparse.Namespace) -> int:
    contents = inspect(args.path)
    if args.plot:
        plot(contents, args.plot, escaped)
    if args.json:
        print(json.dumps(contents.summary, indent=2, default=repr))
    else:
        print("\n".join(map(escaped, _lines(contents))))
    return 0


def escaped(text: str) -> str:
    """`text` with no character that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _size(count: int) -> str:
    return f"{count} B" if count < 1000 else str(tqdm.format_sizeof(count, "B"))


def _lines(contents: Contents) -> Iterator[str]:
    summary = contents.summary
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
        spreads = {spread: policy[spread] for spread in contents.values[name]}
        width = max(len(escaped(own)) for own in [*policy["columns"], *spreads])
        for path, column in policy["columns"].items():
            kind = column["dtype"] + (str(column["shape"]) if column["shape"] else "")
            yield f"  {escaped(path):<{width}}  {kind:<22}{_size(column['bytes']):>10}"
        yield f"  {'':<{width}}" + "".join(f"{figure:>11}" for figure in _FIGURES)
        for spread, figures in spreads.items():
            if figures["count"]:
                values = (figures.get(figure) for figure in _FIGURES)
                numbers = "".join(f"{'-':>11}" if v is None else f"{v:>11.4g}" for v in values)
                odd = f"  ({figures['not_finite']:,} not finite)" if figures["not_finite"] else ""
                yield f"  {spread:<{width}}{numbers}{odd}"
        yield from _findings(policy)


def _findings(policy: dict[str, Any]) -> Iterator[str]:
    if by_agent := list(policy.get("agent_rows", {}).items()):
        shown = ", ".join(f"{agent}: {rows:,}" for agent, rows in by_agent[:_MOST_AGENTS])
        yield f"  Rows of its {len(by_agent):,} agents: {shown}" + (
            ", ..." if len(by_agent) > _MOST_AGENTS else ""
        )
    if "terminated" in policy:
        yield f"  Endings: {policy['terminated']:,} terminated, {policy['truncated']:,} truncated"
    for name, counts in policy.get("action_counts", {}).items():
        total = sum(counts.values())
        yield f"  Share of {name}: " + ", ".join(f"{a}: {n / total:.1%}" for a, n in counts.items())
    for path, found in policy["non_finite"].items():
        yield f"  NOT FINITE: {found['count']:,} in {path}, first at {_place(found)}"
    if not policy["non_finite"]:
        yield "  All values are finite."
    if policy["highest_priorities"]:
        yield "  Highest priorities:"
    for row in policy["highest_priorities"]:
        reward = "" if row["reward"] is None else f", reward {row['reward']:.4g}"
        yield f"  {row['priority']:>11.4g} at {_place(row)}{reward}"


def _place(found: dict[str, Any]) -> str:
    known: list[str] = [name for name in ("episode", "agent", "step") if name in found] or ["row"]
    return ", ".join(f"{name} {found[name]}" for name in known)
