"""Checks and converts the values of single columns: cells, ids, flags, rewards and times."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..core import Array, Data, nests
from .naming import FLAGS, FOLLOWS_RESET, REQUIRED, TIMES, Naming


def with_nones(values: Any) -> Array:
    cells: Array = values.data.astype(object)
    cells[np.ma.getmaskarray(values)] = None
    return cells


def stacked(cells: Array) -> Array:
    """A column with an object for each row as one typed array, if its rows allow that."""
    if not len(cells) or isinstance(cells[0], Mapping | bytes):
        return cells
    try:
        values: Array = nests.as_values(list(cells))
    except ValueError:  # Text among numbers.
        return cells
    if values.dtype == object and values.ndim > 1:  # pandas gives a matrix as an array of arrays.
        inner = stacked(values.ravel())
        return cells if inner.dtype == object else inner.reshape(*values.shape, *inner.shape[1:])
    return values


def by_member(cells: Any) -> Any:
    """A column of dicts with the same keys as a dict of columns, and one of tuples as a tuple."""
    if type(cells) is not np.ndarray or cells.dtype != object or cells.ndim > 1 or not len(cells):
        return cells
    first = cells[0]
    if isinstance(first, Mapping) and first:
        if all(isinstance(row, Mapping) and row.keys() == first.keys() for row in cells):
            members = {key: nests.objects([row[key] for row in cells]) for key in first}
            return {key: by_member(stacked(own)) for key, own in members.items()}
    elif all(isinstance(row, tuple) and len(row) == len(first) > 0 for row in cells):
        return tuple(by_member(stacked(nests.objects(own))) for own in zip(*cells, strict=True))
    return cells


def codes_of(name: str, ids: Any, numbers: dict[Hashable, int]) -> Array:
    """A number for each row's id. New ids enter `numbers` in order of first appearance."""
    if not isinstance(ids, np.ndarray) or ids.size != len(ids):
        raise ValueError(f"column {name!r} must have one id a row")
    ids = (with_nones(ids) if np.ma.is_masked(ids) else np.asarray(ids)).ravel()
    changes = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    codes = [numbers.setdefault(as_id(own), len(numbers)) for own in ids[changes].tolist()]
    return np.repeat(codes, np.diff(changes, append=len(ids)))


def as_id(value: Any) -> Any:
    """HDF5 gives text as bytes."""
    return value.decode() if isinstance(value, bytes) else value


def checked(given: Data) -> Data:
    """One agent's table with a number a row for rewards, flags and times, and without `dones`."""
    table = dict(given)
    if "rewards" in table:
        rewards = scalars("rewards", table["rewards"])
        dtype = {"e": np.float32, "f": np.float32}.get(rewards.dtype.char, np.float64)
        table["rewards"] = rewards.astype(dtype, copy=False)
    for name in table.keys() & {*FLAGS, FOLLOWS_RESET}:
        table[name] = flags(name, table[name])
    for name in table.keys() & TIMES:
        times = scalars(name, table[name])
        if not (times.min() >= 0 and (times.dtype.kind != "f" or np.all(times % 1 == 0))):
            raise ValueError(
                f"column {name!r} must count steps, in whole numbers from 0 on. If it is something "
                f"else, put {name!r}: None in columns"
            )
        table[name] = times.astype(np.int64, copy=False)
    if (dones := table.pop("dones", None)) is not None:  # It is the two proper flags joined.
        table.setdefault("terminateds", dones & ~table.get("truncateds", np.False_))
        table["truncateds"] = table.get("truncateds", False) | dones & ~table["terminateds"]
    if "n_step" in table and np.any(table.pop("n_step") != 1):
        raise ValueError("column 'n_step' shows returns over several steps, which are no steps")
    return table


def missing_values(name: str) -> ValueError:
    remedy = "Fill them in, or drop those rows"
    if not Naming(None).wanted(REQUIRED)(name):
        remedy += f", or leave the column out by putting {name!r}: None in columns"
    return ValueError(f"column {name!r} has missing values. {remedy}")


def scalars(name: str, values: Any) -> Array:
    """One number a row, from the shape (N,) or (N, 1)."""
    if type(values) is not np.ndarray or values.size != len(values):
        raise ValueError(
            f"column {name!r} must have one number a row. For several agents, give the buffer "
            "agents=[...], or give each its own rows, with 'agent_id', 'eps_id' and 't'. For "
            "several envs, join the first two axes, and give 'env_id'"
        )
    if values.dtype.kind not in "biuf":
        raise ValueError(f"column {name!r} must have numbers, but has {values.item(0)!r}")
    return values.ravel()


def flags(name: str, values: Any) -> Array:
    given = scalars(name, values)
    marked = given.astype(bool, copy=False)
    if marked is not given and not np.array_equal(marked, given):
        raise ValueError(f"column {name!r} must be true or false")
    return marked
