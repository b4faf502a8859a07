"""What every reader gives: blocks of flat rows, with one row for each agent's step."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core import Array, Data, nests

BLOCK_BYTES = 8 << 20
"""About how much is read or written at a time."""

LAST = "episode_terminals"
"""Marks each episode's last row, where a file does that apart from the end flags."""

_SPELLINGS = {
    "obs": ("observations",),
    "new_obs": ("next_observations", "next_obs"),
    "terminateds": ("terminals", "terminations", "terminated"),
    "truncateds": ("timeouts", "truncations", "truncated"),
    "dones": ("done",),
}
FLAGS = ("terminateds", "truncateds", "dones", LAST)
KNOWN = {"actions", "rewards", LAST, *_SPELLINGS, *(n for own in _SPELLINGS.values() for n in own)}
"""The columns of a plain transition, in all their spellings."""

Block = list[Data]
"""Whole episodes. Agents whose columns differ have a table each."""


class Dataset(NamedTuple):
    blocks: Callable[[], Iterator[Block]]
    """Reads the data from its start."""
    rows: int | None = None
    """Given only if the layout is checked, so that no later block can differ from the first."""
    has_rllib_actions: bool = False
    """Whether the actions are as an RLlib module gave them, and not as the env got them."""


def library(name: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(
            f"{needed_for} needs {name}: install the 'data' extra of rllib_mabuffers ({error})"
        ) from None


def standard(given: Mapping[str, Any]) -> Data:
    """Arrays, or anything with a shape, under RLlib's names. They must be equally long."""
    table = dict(given)
    for name, others in _SPELLINGS.items():
        found = [own for own in (name, *others) if own in table]
        if len(found) > 1:
            raise ValueError(f"the columns {found} mean the same; give one of them")
        if found:
            table[name] = table.pop(found[0])
    for name in ("obs", "actions", "rewards"):
        if name not in table:
            wanted = " or ".join(map(repr, (name, *_SPELLINGS.get(name, ()))))
            raise ValueError(f"the column {wanted} is missing; there are {sorted(given, key=str)}")
    if not table.keys() & {*FLAGS, "eps_id", "new_obs"}:
        raise ValueError(
            "no column says where episodes end; give 'terminateds', 'eps_id' or 'new_obs'"
        )
    lengths = {
        name: sorted({leaf.shape[:1] for leaf in nests.leaves(own)}) for name, own in table.items()
    }
    if any(own != lengths["rewards"] or not own[0] for own in lengths.values()):
        found_lengths = {
            name: [n for own in shapes for n in own] for name, shapes in lengths.items()
        }
        raise ValueError(f"the columns must have equal lengths, but have {found_lengths}")
    return table


def checked(given: Mapping[str, Any]) -> Data:
    """As `standard`, with arrays for columns, and one number a row for rewards and flags."""
    table = standard({name: _as_column(name, values) for name, values in given.items()})
    rewards = table["rewards"] = scalars("rewards", table["rewards"])
    if rewards.dtype.kind != "f":
        table["rewards"] = rewards.astype(np.float64)
    for name in table.keys() & FLAGS:
        table[name] = flags(name, table[name])
    if (dones := table.pop("dones", None)) is not None:  # It is the two proper flags joined.
        table.setdefault("terminateds", dones & ~table.get("truncateds", np.False_))
        table.setdefault("truncateds", dones & ~table["terminateds"])
    if "n_step" in table and np.any(table.pop("n_step") != 1):
        raise ValueError("column 'n_step' shows returns over several steps, which are no steps")
    return table


def _as_column(name: str, raw: Any) -> Any:
    """Rows that are arrays of their own, as in a data frame, are stacked if they can be."""

    def stacked(leaf: Array) -> Any:
        has_arrays = leaf.dtype == object and leaf.size and isinstance(leaf.flat[0], np.ndarray)
        return nests.as_values(list(leaf)) if has_arrays else leaf

    values = nests.map_leaves(stacked, nests.as_values(raw))
    if name in ("infos", "new_infos") and not (
        type(values) is np.ndarray and all(isinstance(info, Mapping) for info in values.flat)
    ):
        raise ValueError(f"column {name!r} must have a dict for each row")
    return values


def scalars(name: str, values: Any) -> Array:
    """One number a row, from the shape (N,) or (N, 1)."""
    if (
        type(values) is not np.ndarray
        or values.dtype.kind not in "biuf"
        or values.size != len(values)
    ):
        raise ValueError(
            f"column {name!r} must have one number a row. For several agents, give each its own "
            "rows, with 'agent_id', 'eps_id' and 't'"
        )
    return values.ravel()


def flags(name: str, values: Any) -> Array:
    given = scalars(name, values)
    marked = given.astype(bool, copy=False)
    if marked is not given and not np.array_equal(marked, given):
        raise ValueError(f"column {name!r} must be true or false")
    return marked
