"""Draws rows, and reads the transitions or sequences around them as columns."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ..core import windows
from ..core.data import Array, Data, map_leaves, select, spread
from ..core.rows import Rows
from ..core.runs import ABOUT, ENDING, ITEM, LINKS, RUN
from .chunks import OUTPUT, TERMINATED, TRUNCATED, label
from .request import Request
from .store import Store

STATE_OUT = OUTPUT + "state_out"
_ROUNDS = 10  # Of redrawing sequences that are all burn-in. Each draws twice as many.


class Drawn(NamedTuple):
    """One module's sample: an entry for each transition or sequence."""

    data: Data
    """For transitions, the learner's columns. For sequences, grids from `windows.sequences`."""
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


def draw(
    store: Store, request: Request, rng: np.random.Generator, beta: float
) -> dict[Hashable, Drawn]:
    """A sample for each module that has rows."""
    groups = store.table.groups
    for module in request.modules or ():
        if groups and module not in groups:
            raise ValueError(f"unknown {label(module)}; the known modules are {list(groups)}")
    modules = [m for m, g in groups.items() if len(g.rows) and m in (request.modules or groups)]
    if request.synchronized and modules:
        count = -(-request.count // max(1, request.length))
        steps, step_weights = store.table.selector.draw(rng, count, beta)
    sample = {}
    for module in modules:
        if request.synchronized:
            positions, lengths = groups[module].locate(steps)
            draws = np.arange(len(steps)).repeat(1 if lengths is None else lengths)
            picks = positions, step_weights[draws], draws
        else:
            positions, weights = _draw_rows(store, module, request, rng, beta)
            picks = positions, weights, np.arange(len(positions))
        read = _sequences if request.length else _transitions
        if len(positions) and len((drawn := read(store, module, request, rng, *picks)).ids):
            sample[module] = drawn
    return sample


def _draw_rows(
    store: Store, module: Hashable, request: Request, rng: np.random.Generator, beta: float
) -> tuple[Array, Array]:
    """`count` rows, or the starts of as many sequences as hold that many steps."""
    group = store.table.groups[module]
    if not request.length or not request.count:
        return group.selector.draw(rng, request.count, beta)
    rounds = []
    for attempt in range(_ROUNDS):
        starts, weights = group.selector.draw(
            rng, -(-request.count // request.length) << attempt, beta
        )
        lengths = _grid(group.rows, request, starts)[1]
        rounds.append((starts, weights, lengths * (lengths > request.burn_in)))
        starts, weights, lengths = map(np.concatenate, zip(*rounds, strict=True))
        if lengths.sum() >= request.count:
            break
    enough = 1 + lengths.cumsum().searchsorted(request.count)
    return starts[:enough], weights[:enough]


def _grid(rows: Rows, request: Request, starts: Array) -> tuple[Array, Array]:
    shape = request.length, request.burn_in + 1, request.lookback
    return windows.sequences(rows.array(LINKS), rows.head, starts, *shape)


def _names(rows: Rows, request: Request) -> list[str]:
    """The stored columns that the request asks for."""
    names = ["obs", "actions", LINKS, *["infos"] * bool(request.infos)]
    for name in rows.columns:
        if name.startswith(OUTPUT) and (request.outputs or (request.length and name == STATE_OUT)):
            names.append(name)
    return names


def _transitions(
    store: Store, module: Hashable, request: Request, rng: np.random.Generator,
    starts: Array, weights: Array, draws: Array,
) -> Drawn:  # fmt: skip
    rows, (low, high) = store.table.groups[module].rows, request.n_step
    horizons = np.full(len(starts), low)
    if high > low:
        # Agents of one env step look equally far ahead.
        horizons = rng.integers(low, high + 1, len(starts))[draws.searchsorted(draws)]
    returns, steps, after = windows.n_step_returns(
        rows.array(LINKS), rows.array("rewards"), starts, horizons, request.gamma
    )
    data = rows.read(starts, _names(rows, request))
    links = data.pop(LINKS)
    following, about, ending = _following(store, module, request, after, links[:, RUN])
    data |= {"new_obs": following["obs"], "rewards": returns, "n_step": steps}
    if request.infos:
        data["new_infos"] = following["infos"]
    ids = links[:, ITEM].copy() if store.synchronized else starts.copy()
    return Drawn(data, ids, weights, links, about, np.ones(len(ids), np.int64), ending, draws)


def _sequences(
    store: Store, module: Hashable, request: Request, _rng: np.random.Generator,
    drawn: Array, weights: Array, draws: Array,
) -> Drawn:  # fmt: skip
    rows = store.table.groups[module].rows
    grid, lengths = _grid(rows, request, drawn)
    kept = lengths > request.burn_in
    grid, lengths, drawn = grid[kept], lengths[kept], drawn[kept]
    entries = np.arange(len(grid))
    ends = entries * grid.shape[1] + request.lookback + lengths
    after = grid.ravel()[ends]
    grid[entries, request.lookback + lengths] = -1
    places = np.flatnonzero(grid >= 0)
    data = rows.read(grid.ravel()[places], [*_names(rows, request), "rewards"])
    data = spread(data, places, grid.size)
    links = data.pop(LINKS)[request.lookback :: grid.shape[1]]
    following, about, ending = _following(store, module, request, after, links[:, RUN])
    for name, values in following.items():
        data[name] = _overlaid(data[name], ends, values)
    data = map_leaves(lambda leaf: leaf.reshape(*grid.shape, *leaf.shape[1:]), data)
    ids = rows.read(drawn, [LINKS])[LINKS][:, ITEM] if store.synchronized else drawn
    return Drawn(data, ids, weights[kept], links, about, lengths, ending, draws[kept])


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
    outputs = {name.removeprefix(OUTPUT): data[name] for name in data if name.startswith(OUTPUT)}
    return outputs | {name: data[name] for name in data if not name.startswith(OUTPUT)} | own


def _padded(drawn: Drawn, request: Request, own: Data) -> tuple[Data, Data]:
    first, length, offsets = request.lookback, request.length, np.arange(request.length)
    real = offsets < drawn.lengths[:, None]
    last = offsets == drawn.lengths[:, None] - 1

    def window(name: str, start: int) -> Any:
        rows = select(select(drawn.data[name], np.s_[:, start : start + length]), real)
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
        "batch_indexes": id_grid(drawn.ids, drawn.lengths, request),
        "loss_mask": real,
        "seq_lens": drawn.lengths.astype(np.int32),
    }


def id_grid(ids: Array, lengths: Array, request: Request) -> Array:
    """Each sequence's id at its steps, with -1 on burn-in and padding."""
    offsets = np.arange(request.length)
    return np.where((offsets >= request.burn_in) & (offsets < lengths[:, None]), ids[:, None], -1)
