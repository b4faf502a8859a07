"""Works out the episodes from the ids and end flags of all rows, before any other column is read.

The rows are put *in order*: episode by episode, in each agent by agent, and then step by step.
"""

from typing import NamedTuple

import numpy as np

from ..core import Array, Data, chunks, nests
from .naming import LAST, STARTS, TIMES, Naming
from .values import codes_of

STEP_COUNTER = nests.PRIVATE + "step counter"
"""The key for the column that `lookalikes.step_counter` names."""
SEAMS = nests.PRIVATE + "seams"
"""The key that counts the batches with `is_seam` up to each row."""
_OWNERS = ("module_id", "agent_id", "agent_index")


class Marks(NamedTuple):
    """What the ids and flags say of each row, in order."""

    last: Array
    """Whether no row follows this one in its run."""
    endings: Array
    episodes: Array
    t: Array | None
    env_steps: Array | None

    def at(self, rows: Array | slice) -> "Marks":
        return Marks._make(own if own is None else own[rows] for own in self)


def in_order(keys: Data, rows: int, has_next: bool, naming: Naming) -> tuple[Array | None, Marks]:
    """The source's rows in order, or None if they are so already, and their marks.

    Args:
        keys: The checked ids, times and flags of all rows. The ids are numbers from 0 on.
        has_next: The source has next observations, which show what `keys` may not.
    """
    if "agent_id" in keys and not ("eps_id" in keys and keys.keys() & TIMES):
        raise ValueError("rows with 'agent_id' also need 'eps_id', and 'env_step' or 't'")
    keys = keys | ({"eps_id": _episode_numbers(keys)} if "eps_id" in keys else {})
    order, is_end = _sorted(keys, rows)
    if order is not None:
        keys = nests.select(keys, order)
    last, endings = _ends(keys, is_end)
    if not has_next:
        _check_pairs(keys, order, is_end, last, naming)
    elif "t" in keys:
        last[:-1] |= np.diff(keys["t"]) != 1
    if (episodes := keys.get("eps_id")) is None:
        lengths = np.diff(np.flatnonzero(last), prepend=-1)
        episodes = np.arange(len(lengths), dtype=np.min_scalar_type(-rows)).repeat(lengths)
    marks = Marks(last, endings, episodes, keys.get("t"), keys.get("env_step", keys.get("t")))
    if order is None or "eps_id" in keys:
        return order, marks
    # Envs and modules take turns as they did in the source, so that the oldest rows leave first.
    firsts = lengths.cumsum() - lengths
    by_age = order[firsts].argsort()
    turns = nests.ranges(firsts[by_age], lengths[by_age])
    renumbered = np.arange(len(firsts)).repeat(lengths[by_age])
    return order[turns], marks.at(turns)._replace(episodes=renumbered)


def _episode_numbers(keys: Data) -> Array:
    """A number for each row's episode, in order of first appearance. Each env has its own ids.

    An id that has the same step of an agent twice stands for several episodes, as when two exports
    are joined. Each stretch of adjacent rows is then an episode, as long as time does not go back.
    """
    episodes: Array = keys["eps_id"]
    if "env_id" in keys:
        episodes = episodes * (keys["env_id"].max() + 1) + keys["env_id"]
    episodes = codes_of("eps_id", episodes, {})  # They were numbered module by module.
    owners, times = [keys[n] for n in _OWNERS if n in keys], [keys[n] for n in TIMES if n in keys]
    if not any(_has_repeats([time, *owners, episodes]) for time in times):
        return episodes
    by_env, stretches = _by_env(keys, len(episodes)), np.empty_like(episodes)
    starts = (np.diff(episodes[by_env]) != 0) | (np.diff(times[-1][by_env]) < 0)
    stretches[by_env] = np.append(0, starts.cumsum())
    return codes_of("eps_id", stretches, {})


def _has_repeats(columns: list[Array]) -> bool:
    order = np.lexsort(columns)
    return not np.any([np.diff(column[order]) for column in columns], axis=0).all()


def _by_env(keys: Data, rows: int) -> Array:
    """The rows of one env after another."""
    return keys["env_id"].argsort(kind="stable") if "env_id" in keys else np.arange(rows)


def _sorted(keys: Data, rows: int) -> tuple[Array | None, Array]:
    """The order that brings rows with the same ids together, and which are the last of those."""
    is_end = np.zeros(rows, bool)
    is_end[-1] = True
    if not (ids := [keys[name] for name in ("eps_id", "env_id", *_OWNERS) if name in keys]):
        return None, is_end
    times = [keys[name] for name in TIMES if name in keys and "eps_id" in keys]
    order = np.lexsort([*times[-1:], *reversed(ids)])
    is_end[:-1] = np.any([np.diff(own[order]) for own in ids], axis=0)
    return (order if (np.diff(order) != 1).any() else None), is_end


def _ends(keys: Data, is_end: Array) -> tuple[Array, Array]:
    """Which rows end a run by their ids or flags, and the ending bits."""
    blank = np.zeros(len(is_end), bool)
    terminated, truncated = keys.get("terminateds", blank), keys.get("truncateds", blank)
    marked = keys.get(LAST, blank)
    if STARTS in keys:
        marked = marked | is_end | np.append(keys[STARTS][1:], False)
    last = is_end | marked if LAST in keys else is_end | marked | terminated | truncated
    truncated = last & (truncated | (marked & ~terminated))
    bits = (last & terminated) * np.uint8(chunks.TERMINATED), truncated * np.uint8(chunks.TRUNCATED)
    return last, bits[0] | bits[1]


def _check_pairs(
    keys: Data, order: Array | None, is_end: Array, last: Array, naming: Naming
) -> None:
    """Without next observations, refuse rows of which it is not sure that they follow each other.

    A jump in `t` is added to `last`.
    """
    shows_limits = keys.keys() & {"eps_id", "t", "truncateds", STARTS, LAST}
    all_terminate = "terminateds" in keys and keys["terminateds"][is_end].all()
    if not (shows_limits or all_terminate or "truncateds" in naming.given):
        raise ValueError(
            "its last row does not terminate, so there may be time limits, but no column says "
            "where episodes end at them. Add 'truncateds', 'eps_id' or 'new_obs'. If there were no "
            f"time limits, pass {naming.suggest({'truncateds': None})}"
        )
    follows = ~last[:-1]
    if "t" in keys:
        _check_steps(keys, follows)
        last[:-1] |= np.diff(keys["t"]) != 1
    elif "env_step" not in keys:
        _check_adjacent(keys, order, follows, naming)


def _check_steps(keys: Data, follows: Array) -> None:
    t, steps = keys["t"], np.diff(keys["t"])
    if "eps_id" not in keys and (follows & (steps <= 0) & (t[1:] > t.min())).any():
        raise ValueError(
            "column 't' stands still or goes back within an episode, as if rows were shuffled or "
            "envs interleaved; give 'eps_id', 'env_id' or 'new_obs'"
        )
    if (follows & (steps > 1)).sum() > (follows & (steps == 1)).sum():
        raise ValueError(
            "column 't' mostly rises by more than 1, as if steps were missing. If none are, put "
            "'env_step': 't' in columns, so that it only gives the rows' order"
        )


def _check_adjacent(keys: Data, order: Array | None, follows: Array, naming: Naming) -> None:
    """Without times, rows follow each other as they do in the source."""
    if STEP_COUNTER in keys:
        strides = np.diff(keys[STEP_COUNTER].astype(np.int64))[follows]
        if len(strides) and (strides.min() < 1 or np.ptp(strides)):
            given = dict(naming.given)
            name = given.pop(STEP_COUNTER)
            raise ValueError(
                f"{name!r} could be 't', and does not count up row by row. If so, pass "
                f"columns={given | {'t': name}}. Otherwise put None there"
            )
    if SEAMS in keys and (follows & (np.diff(keys[SEAMS]) != 0)).any():
        raise ValueError(
            "a file ends within an episode, and nothing shows whether the next goes on with it. "
            "Give 't' or 'new_obs'. Or give a data frame: one of all files if it does, or else a "
            "list with one for each"
        )
    if order is not None:
        envs = np.empty_like(order)
        envs[order] = keys.get("env_id", 0)
        places = envs.argsort(kind="stable").argsort()
        if (follows & (np.diff(places[order]) != 1)).any():
            raise ValueError(
                "an episode's rows lie apart, and nothing shows that they follow each other; give "
                "'t' or 'new_obs', or 'env_id' if envs are interleaved"
            )
