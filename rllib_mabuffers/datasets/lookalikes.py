"""Refuses a source that lacks one of our columns, but has an unknown one that could be it.

Nothing is ever read on a guess. The names here only choose the message.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import Data, nests
from . import flat_names
from .naming import LAST, OURS, STARTS, Naming, names_in

_REQUIRED = ("obs", "actions", "rewards")
_SEEN = r"(obs\w*?|states?|s|pixels|images?|frames?)"
_NEXT = r"(next|new|nxt|post|after|prime|tp1|t1|[12p])"
_NUMBERED = r"(_?(ids?|idx|index|indices|num|number|no|name))?"
_PATTERNS = {
    "new_obs": rf"{_NEXT}_?{_SEEN}(_\w+)?|{_SEEN}_?{_NEXT}|{_SEEN}_",
    "obs": rf"{_SEEN}(_t)?|obs\w*",
    "actions": r"a|acs?|acts?|\w*actions?(_t)?",
    "rewards": r"r|\w*rew(s|ards?)?(_t)?",
    "truncateds": r"\w*(trunc|timed?_?out|time_?limit)\w*",
    "terminateds": r"\w*(termin|absorb|game_?over)\w*|(\w+_)?(terms?|dead|died)",
    "dones": r"d|(?!(\w+_)?not_?)(\w+_)?(dones?|ended|finished)(_\w+)?",
    STARTS: r"(\w+_)?(firsts?|starts?|resets?|new_episode)",
    LAST: r"(\w+_)?(lasts?|ends?)",
    "eps_id": rf"(ep|eps|episodes?|traj|trajectory|demo|rollout|game|trial){_NUMBERED}",
    "env_id": rf"(env|environment|worker){_NUMBERED}",
    "agent_id": rf"(agent|player){_NUMBERED}",
    "priority": r"priorities",
}
_OF_ANY_SHAPE = ("new_obs", "obs", "actions")
_INDIRECT = r"(\w+_)?(not?n?_?(dones?|termin\w*)|discounts?|continues?|step_type)|masks?|cont"
"""Columns that tell of terminations, but are no flag of them."""
_STEPS = rf"(\w+_)?(step|timestep|frame|time){_NUMBERED}"


def could_be_a_space(name: str) -> bool:
    return any(re.fullmatch(_PATTERNS[ours], _plain(name)) for ours in _OF_ANY_SHAPE)


def _could_be_ours(name: str) -> bool:
    return any(re.fullmatch(pattern, _plain(name)) for pattern in _PATTERNS.values())


def check(table: Data, naming: Naming, is_one_episode: bool) -> None:
    """`table` has our names. Without one of `_REQUIRED` it is refused in any case."""
    unknown, doubts = _unknown(table, naming), Data()
    for ours in _missing(table, naming, is_one_episode):
        if found := _by_name(ours, unknown, naming):
            doubts[ours] = found
            unknown = {n: own for n, own in unknown.items() if n not in names_in(found)}
    if "obs" not in table and "obs" not in doubts and "state" in table:
        doubts["obs"] = "state"
    if not doubts and "obs" in table and "batch_indexes" not in table:
        doubts = _by_values(table, unknown, naming, is_one_episode)
    if absent := [name for name in _REQUIRED if name not in table]:
        wanted = " or ".join(map(repr, Naming(None).names_of(absent[0])))
        raise ValueError(
            f"the column {wanted} is missing; there are {list(flat_names.flattened(table))}. Say "
            f"which is which, as in {naming.suggest(dict.fromkeys(absent, ...) | doubts)}"
        )
    if doubts and "batch_indexes" not in table:  # With that, the names are a buffer's own.
        problems = [f"no {ours!r}, but {found!r} could be that" for ours, found in doubts.items()]
        raise ValueError(
            f"it has {', and '.join(problems)}. If so, pass {naming.suggest(doubts)}. Otherwise "
            "put None there, which says that the source has no such column"
        )
    if not table.keys() & {"terminateds", "dones"} and "terminateds" not in naming.given:
        for name, values in unknown.items():
            if re.fullmatch(_INDIRECT, _plain(name)) and _is_scalar(values):
                raise ValueError(
                    f"it has no 'terminateds', but {name!r} may tell of them. Work them out from "
                    f"it, or pass {naming.suggest({'terminateds': None})} if there are none"
                )


def step_counter(table: Data, naming: Naming) -> str | None:
    """An unknown column that could be `t`. It matters only if it contradicts the rows' order."""
    if table.keys() & {"t", "env_step", "new_obs"} or "t" in naming.given:
        return None
    for name, values in _unknown(table, naming).items():
        if re.fullmatch(_STEPS, _plain(name)) and _is_scalar(values) and values.dtype.kind in "iu":
            return name
    return None


def _missing(table: Data, naming: Naming, is_one_episode: bool) -> Iterator[str]:
    """Those of our columns that would change how the rows are read."""
    settled = table.keys() | naming.given.keys()
    if "dones" in table and table.keys() & {"terminateds", "truncateds"}:
        settled |= {"terminateds", "truncateds"}
    if {"terminateds", "truncateds"} <= settled or naming.given.get("terminateds", "") is None:
        settled.add("dones")
    if is_one_episode or table.keys() & {"eps_id", STARTS, LAST}:
        settled |= {"eps_id", STARTS, LAST}
    if is_one_episode or "eps_id" in table:
        settled.add("env_id")
    return (name for name in _PATTERNS if name not in settled)


def _unknown(table: Data, naming: Naming) -> Data:
    """The further columns that the user has not named, and their members at every depth."""

    def with_members(name: str, values: Any) -> Iterator[tuple[str, Any]]:
        yield name, values
        for key, member in values.items() if isinstance(values, dict) else ():
            yield from with_members(f"{name}.{key}", member)

    further = (name for name in table if name not in OURS)
    chosen = [n for n in further if n not in naming.given or _could_be_ours(str(n))]
    return dict(pair for name in chosen for pair in with_members(str(name), table[name]))


def _by_name(ours: str, unknown: Data, naming: Naming) -> Any:
    if ours == "new_obs" and (found := _following(naming.given.get("obs") or "obs", unknown)):
        return found
    for name, values in unknown.items():
        fits = ours in _OF_ANY_SHAPE or _is_scalar(values)
        is_indirect = re.fullmatch(_INDIRECT, _plain(name))
        if fits and not is_indirect and re.fullmatch(_PATTERNS[ours], _plain(name)):
            if isinstance(values, dict) and len(values) == 1 and ours != "new_obs":
                return f"{name}.{next(iter(values))}"
            return naming.given.get(name, name)
    return None


def _following(spec: Any, unknown: Data) -> Any:
    """`spec` with a name such as ``next_x`` for each ``x`` in it, if all of them have one."""
    if isinstance(spec, dict):
        members = {key: _following(member, unknown) for key, member in spec.items()}
        return members if all(members.values()) else None
    if isinstance(spec, list):
        names = [_following(name, unknown) for name in spec]
        return names if all(names) else None
    pattern = rf"{_NEXT}_?{_plain(spec)}|{_plain(spec)}_?{_NEXT}"
    return next((name for name in unknown if re.fullmatch(pattern, _plain(name))), None)


def _by_values(table: Data, unknown: Data, naming: Naming, is_one_episode: bool) -> Data:
    """Under any name, a twin of `obs` could be `new_obs`, and a column of booleans an end flag."""
    missing, seen = set(_missing(table, naming, is_one_episode)), table["obs"]
    if "dones" in table:
        missing -= {"terminateds", "truncateds"}
    if is_one_episode or table.keys() & {"new_obs", "eps_id", "t", STARTS, LAST}:
        missing.discard("truncateds")
    for name, values in unknown.items():
        is_twin = nests.row_shape(values) == nests.row_shape(seen) and not _is_scalar(seen)
        if "new_obs" in missing and is_twin and nests.same_types(values, seen):
            return {"new_obs": name}
        if _is_scalar(values) and values.dtype == bool and not _could_be_ours(name):
            for ours in sorted(missing & {"terminateds", "truncateds"}):
                return {ours: name}
    return {}


def _is_scalar(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.size == len(values)


def _plain(name: str) -> str:
    """A name in lower case, with underscores between its words."""
    return re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).lower()
