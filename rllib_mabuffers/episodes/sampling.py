"""Reads the transitions or sequences around drawn rows, as columns."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core.columns.rows import Rows
from ..core.common.nests import Array, Data, map_leaves, objects, select, spread
from ..core.runs import kernels
from ..core.runs.links import ABOUT, ENDING, EPISODE, LINKS, OWNER, RUN, STEP
from .chunks import OUTPUT, TERMINATED, TRUNCATED
from .picking import Picks, pick, sequences
from .request import Request
from .store import Store

STATE_OUT = OUTPUT + "state_out"


class Drawn(NamedTuple):
    """One module's sample: an entry for each transition or sequence."""

    data: Data
    """For transitions, the learner's columns. For sequences, grids from `kernels.sequences`."""
    ids: Array
    """What `update_priorities` takes: the drawn rows, or their env steps."""
    weights: Array
    links: Array
    """Of each first row."""
    about: Array
    lengths: Array
    """The steps in each sequence; 1 for a transition."""
    ending: Array
    """`TERMINATED` and `TRUNCATED`, where the entry reaches the end of its run."""
    draws: Array
    """Which draw each entry is from. Synchronized modules share draws."""
    earlier: Data | None = None
    """For transitions with a lookback, grids of the steps before. Zeros where none is held."""


def draw(
    store: Store, request: Request, rng: np.random.Generator, beta: float
) -> dict[Hashable, Drawn]:
    """A sample for each module that has rows."""
    sample, read = {}, _sequences if request.length else _transitions
    for module, picks in pick(store, request, rng, beta):
        if len(picks.rows) and len((drawn := read(store, module, request, rng, picks)).ids):
            if request.ids:
                _add_identities(store, drawn, request)
            sample[module] = drawn
    return sample


def _add_identities(store: Store, drawn: Drawn, request: Request) -> None:
    """Say whose steps these are, in extra model outputs."""
    agents = objects([store.owners.agents[owner] for owner in drawn.about[:, OWNER].tolist()])
    ids = {"agent_id": agents, "t": drawn.links[:, STEP], "eps_id": drawn.about[:, EPISODE]}
    if not request.length:
        drawn.data.update({OUTPUT + name: values.copy() for name, values in ids.items()})
    if grids := drawn.data if request.length else drawn.earlier:
        width = grids["rewards"].shape[1]
        grids |= {OUTPUT + name: values[:, None].repeat(width, 1) for name, values in ids.items()}
        grids[OUTPUT + "t"] += np.arange(width) - request.lookback


def _names(rows: Rows, request: Request) -> list[str]:
    """The stored columns that the request asks for."""
    names = ["obs", "actions", LINKS, *["infos"] * bool(request.infos)]
    recurrent = request.length or request.lookback
    for name in rows.columns:
        if name.startswith(OUTPUT) and (request.outputs or (recurrent and name == STATE_OUT)):
            names.append(name)
    return names


def _transitions(
    store: Store, module: Hashable, request: Request, rng: np.random.Generator, picks: Picks
) -> Drawn:
    starts, weights, draws, ids = picks
    rows, (low, high) = store.table.groups[module].rows, request.n_step
    horizons = np.full(len(starts), low)
    if high > low:
        # Agents of one env step look equally far ahead.
        horizons = rng.integers(low, high + 1, len(starts))[draws.searchsorted(draws)]
    returns, steps, after = kernels.n_step_returns(
        rows.array(LINKS), rows.array("rewards"), starts, horizons, request.gamma
    )
    data = rows.read(starts, _names(rows, request))
    links = data.pop(LINKS)
    following, about, ending = _following(store, module, request, after, links[:, RUN])
    data |= {"new_obs": following["obs"], "rewards": returns, "n_step": steps}
    if request.infos:
        data["new_infos"] = following["infos"]
    earlier = _earlier(rows, request, starts) if request.lookback else None
    ones = np.ones(len(ids), np.int64)
    return Drawn(data, ids, weights, links, about, ones, ending, draws, earlier)


def _earlier(rows: Rows, request: Request, starts: Array) -> Data:
    grid, _ = kernels.sequences(rows.array(LINKS), rows.head, starts, 1, 1, request.lookback)
    data = _read_grid(rows, request, grid[:, : request.lookback])
    return _in_grid({name: data[name] for name in data if name != LINKS}, len(starts))


def _read_grid(rows: Rows, request: Request, grid: Array) -> Data:
    """The rows at a grid's positions, flat, and blank ones where it has -1."""
    places = np.flatnonzero(grid >= 0)
    data = rows.read(grid.ravel()[places], [*_names(rows, request), "rewards"])
    return spread(data, places, grid.size)


def _in_grid(data: Data, entries: int) -> Data:
    def shaped(leaf: Array) -> Array:
        return leaf.reshape(entries, len(leaf) // max(1, entries), *leaf.shape[1:])

    grids: Data = map_leaves(shaped, data)
    return grids


def _sequences(
    store: Store, module: Hashable, request: Request, _rng: np.random.Generator, picks: Picks
) -> Drawn:
    rows = store.table.groups[module].rows
    grid, lengths = sequences(rows, request, picks.rows)
    grid, lengths, _, weights, draws, ids = (each[lengths > 0] for each in (grid, lengths, *picks))
    entries = np.arange(len(grid))
    ends = entries * grid.shape[1] + request.lookback + lengths
    after = grid.ravel()[ends]
    grid[entries, request.lookback + lengths] = -1
    data = _read_grid(rows, request, grid)
    links = data.pop(LINKS)[request.lookback :: grid.shape[1]]
    following, about, ending = _following(store, module, request, after, links[:, RUN])
    for name, values in following.items():
        data[name] = _overlaid(data[name], ends, values)
    data = _in_grid(data, len(grid))
    return Drawn(data, ids, weights, links, about, lengths, ending, draws)


def _following(
    store: Store, module: Hashable, request: Request, after: Array, runs: Array
) -> tuple[Data, Array, Array]:
    """The observations in rows `after`, or at the runs' ends; the runs; and their endings."""
    rows, ends = store.table.groups[module].rows, store.runs[module].ends
    names = ["obs", "infos"] if request.infos else ["obs"]
    data = rows.read(np.maximum(after, rows.head), names)
    at_end = np.flatnonzero(after < 0)
    if len(at_end):
        data = _overlaid(data, at_end, ends.read(runs[at_end], names))
    about = ends.array(ABOUT).take(runs, 0)
    return data, about, about[:, ENDING] * (after < 0)


def _overlaid(target: Any, places: Array, values: Any) -> Any:
    def overlay(into: Array, leaf: Array) -> Array:
        into = into.astype(np.result_type(into, leaf), copy=False)  # Either may have widened.
        into[places] = leaf
        return into

    return map_leaves(overlay, target, values)


def columns(drawn: Drawn, request: Request) -> Data:
    """The sample as RLlib's learner connector would lay it out."""
    data = drawn.data
    own = {
        "terminateds": (drawn.ending & TERMINATED) > 0,
        "truncateds": (drawn.ending & TRUNCATED) > 0,
        "weights": drawn.weights,
        "batch_indexes": drawn.ids,
    }
    if request.length:
        data, own = _padded(drawn, request, own)
    elif drawn.earlier is not None and STATE_OUT in data:
        own["state_in"] = select(drawn.earlier[STATE_OUT], np.s_[:, -1])
    outputs = {name.removeprefix(OUTPUT): data[name] for name in data if name.startswith(OUTPUT)}
    return outputs | {name: data[name] for name in data if not name.startswith(OUTPUT)} | own


def _padded(drawn: Drawn, request: Request, own: Data) -> tuple[Data, Data]:
    first, longest, offsets = request.lookback, drawn.lengths.max(), np.arange(request.length)
    real = offsets < drawn.lengths[:, None]
    last = offsets == drawn.lengths[:, None] - 1

    def window(name: str, start: int) -> Any:
        rows = select(
            select(drawn.data[name], np.s_[:, start : start + longest]), real[:, :longest]
        )
        padded = spread({name: rows}, np.flatnonzero(real), real.size)[name]
        return map_leaves(lambda leaf: leaf.reshape(*real.shape, *leaf.shape[1:]), padded)

    data = {name: window(name, first) for name in drawn.data}
    data["new_obs"] = window("obs", first + 1)
    if STATE_OUT in data:
        states = drawn.data[STATE_OUT]
        data["next_state_in"] = select(states, np.s_[:, first])
        # The grid's last column never has a step, so without a lookback this gives zeros.
        data["state_in"] = select(states, np.s_[:, first - 1])
    return data, {
        "terminateds": own["terminateds"][:, None] & last,
        "truncateds": own["truncateds"][:, None] & last,
        "weights": drawn.weights[:, None] * real,
        "n_step": real.astype(np.int64),
        "batch_indexes": id_grid(drawn.ids, drawn.lengths, request.burn_in, request.length),
        "loss_mask": real,
        "seq_lens": drawn.lengths.astype(np.int32),
    }


def id_grid(ids: Array, lengths: Array, burn_in: int, width: int) -> Array:
    """Each sequence's id at its steps, with -1 on burn-in and padding."""
    offsets = np.arange(width)
    return np.where((offsets >= burn_in) & (offsets < lengths[:, None]), ids[:, None], -1)
