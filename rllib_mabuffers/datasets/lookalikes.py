"""Refuses a source that lacks one of our columns, but has an unknown one that could be it.

Nothing is ever read on a guess. The names here only choose between reading and refusing.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import Data, nests
from . import flat_names
from .dataset import Batch
from .naming import LAST, OURS, REQUIRED, SPELLINGS, STARTS, Naming, names_in

_SEEN = r"(obs\w*?|states?|s|pixels|images?|frames?)"
_NEXT = r"(next|new|nxt|post|after|prime|tp1|t1|[12p])"
_NUMBERED = r"(_?(ids?|idx|index|indices|num|number|no|name))?"
_EPISODE = r"(ep|eps|episodes?|traj|trajectory|demo|rollout|game|trial|session|seq|sequence|run)"
_ENV = r"(env|environment|worker|actor|vector|seed)"
_PATTERNS = {
    "new_obs": rf"{_NEXT}_?{_SEEN}(_\w+)?|{_SEEN}_?{_NEXT}|{_SEEN}_",
    "obs": rf"{_SEEN}(_t)?|obs\w*",
    "actions": r"a|acs?|acts?|\w*actions?(_t)?",
    "rewards": r"r|\w*rew(s|ards?)?(_t)?",
    "truncateds": r"\w*(trunc|timed?_?out|time_?limit)\w*",
    "terminateds": r"\w*(termin|absorb|game_?over)\w*|(\w+_)?(terms?|dead|died)",
    "dones": r"d|(\w+_)?(dones?|ended|finished)(_\w+)?",
    STARTS: r"(\w+_)?(firsts?|starts?|resets?|new_episode)",
    LAST: r"(\w+_)?(lasts?|ends?)",
    "eps_id": _EPISODE + _NUMBERED,
    "env_id": _ENV + _NUMBERED,
    "agent_id": rf"(agent|player){_NUMBERED}",
    "priority": r"priorities",
}
_OF_SPACES = ("new_obs", "obs", "actions")
_OF_ANOTHER_STEP = r"(prev|previous|last|old|final|terminal)_(obs|state|act|rew)\w*"
_EARLIER_OBS = r"(prev|previous|last|old)_(obs|state)\w*"
_INDIRECT = r"(\w+_)?(not?n?_?(dones?|termin\w*)|discounts?|continues?|step_type)|masks?|cont"
"""Columns that tell of terminations, but are no flag of them."""
_BOUNDS = rf"(\w+_)?{_EPISODE}s?(_?(ids?|idx|index|ends?|starts?|lens?|lengths?|offsets?))"
_STEPS = rf"(\w+_)?(step|timestep|frame|time){_NUMBERED}"
_PADDING = ("filled", "valid", "is_valid", "is_pad", "padding", "padded")
_MARKS = {"eps_id", STARTS, LAST}


def could_be_a_space(name: str) -> bool:
    return any(_fits(_PATTERNS[ours], name) for ours in _OF_SPACES)


def could_name_an_episode(file_name: str) -> bool:
    """Whether a file, such as ``episode_7``, may not go on with the one before it."""
    return _fits(rf"(\w+_)?({_EPISODE}|{_ENV})_?\d\w*", file_name)


def check_names(table: Data, naming: Naming, batch: Batch) -> None:
    """`table` has our names. Without one of `REQUIRED` it is refused in any case."""
    unknown, doubts = _unknown(table, naming), Data()
    missing = _missing(table, naming, batch)
    for ours in missing:
        if found := _by_name(ours, unknown, naming):
            doubts[ours] = found
            unknown = {n: own for n, own in unknown.items() if n not in names_in(found)}
    for flag in {"terminateds", "truncateds", "dones"} & table.keys() - naming.given.keys():
        for name in unknown.keys() & {f"next.{own}" for own in (flag, *SPELLINGS[flag])}:
            doubts[flag] = name  # TorchRL has both, and this one is the step's.
    if "obs" not in table and "obs" not in doubts and "state" in table:
        doubts["obs"] = "state"
    if absent := [name for name in REQUIRED if name not in table]:
        wanted = " or ".join(map(repr, Naming(None).names_of(absent[0])))
        raise ValueError(
            f"the column {wanted} is missing; there are {list(flat_names.flattened(table))}. Say "
            f"which is which, as in {naming.suggest(dict.fromkeys(absent, '<its name>') | doubts)}"
        )
    if is_a_buffers_own(table):
        return
    if doubts:
        _refuse(doubts, naming)
    if doubts := _by_values(table, unknown, missing, naming, batch):
        could_be_either = "terminateds" in doubts and "truncateds" in missing
        _refuse(doubts, naming, ", or use 'truncateds' if it marks time limits" * could_be_either)
    if "terminateds" in missing:
        for name in (n for n, own in unknown.items() if _fits(_INDIRECT, n) and _is_scalar(own)):
            raise ValueError(
                f"it has no 'terminateds', but {name!r} may tell of them. Work them out from it, "
                f"or if it does not, pass {naming.suggest({'terminateds': None})}"
            )
    for name in batch.left_out:
        if "truncateds" in missing and _fits(_PATTERNS["truncateds"], name):
            _refuse({"truncateds": name}, naming)
        is_unmarked = "eps_id" in missing and not table.keys() & {"new_obs", "truncateds", "t"}
        if is_unmarked and _fits(_BOUNDS, name):
            raise ValueError(
                f"it has no 'eps_id', but {name!r} may mark the episodes. If it has an id for each "
                f"row, pass {naming.suggest({'eps_id': name})}, and otherwise give a dict for each "
                "episode. If it marks none, put None there"
            )


def check_values(table: Data, naming: Naming) -> None:
    """What may show only in a later table: a time limit in the infos, and padding."""
    if is_a_buffers_own(table):
        return
    if "infos" in table:
        prefix, given = f"{naming.given.get('infos', 'infos')}.", naming.given.get("truncateds")
        names = {f"{prefix}{key}" for info in table["infos"].flat for key in info}
        is_absent = "truncateds" not in table.keys() | naming.given.keys()
        if is_absent or (str(given).startswith(prefix) and given not in names):  # It is misspelled.
            for name in (own for own in names if _fits(_PATTERNS["truncateds"], own)):
                _refuse({"truncateds": name}, naming)
    for name in table.keys() & _PADDING - naming.given.keys():
        if _is_scalar(table[name]) and (table[name] != table[name].flat[0]).any():
            raise ValueError(
                f"column {name!r} seems to mark padding. Cut those rows off. If they are steps, "
                f"pass {naming.suggest({name: name})}"
            )


def is_a_buffers_own(table: Data) -> bool:
    """Whether the rows come from one of our buffers, so that all names mean what they say."""
    return "batch_indexes" in table


def step_counter(table: Data, naming: Naming) -> str | None:
    """An unknown column that could be `t`. It matters only if it contradicts the rows' order."""
    if table.keys() & {"t", "env_step", "new_obs"} or "t" in naming.given:
        return None
    for name, values in _unknown(table, naming).items():
        if _fits(_STEPS, name) and _is_scalar(values) and values.dtype.kind in "iu":
            return name
    return None


def _refuse(doubts: Data, naming: Naming, or_else: str = "") -> None:
    problems = " and ".join(f"{found!r} could be {ours!r}" for ours, found in doubts.items())
    raise ValueError(
        f"{problems}. If so, pass {naming.suggest(doubts)}{or_else}. Otherwise put None there, "
        "which says that the source has no such column"
    )


def _missing(table: Data, naming: Naming, batch: Batch) -> list[str]:
    """Those of our columns that would change how the rows are read."""
    settled = table.keys() | naming.given.keys()
    if "dones" in table and table.keys() & {"terminateds", "truncateds"}:
        settled |= {"terminateds", "truncateds"}
    if {"terminateds", "truncateds"} <= settled or naming.given.get("terminateds", "") is None:
        settled.add("dones")
    if batch.episode is not None or table.keys() & _MARKS:
        settled |= _MARKS
    if batch.episode is not None or "eps_id" in table:
        settled.add("env_id")
    return [name for name in _PATTERNS if name not in settled]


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
    """The entry of `columns` that would make an unknown column ours, or None."""
    if ours == "new_obs" and (found := _following(naming.given.get("obs") or "obs", unknown)):
        return found
    for name, values in unknown.items():
        if _fits(_INDIRECT, name) or _fits(_OF_ANOTHER_STEP, name):
            continue
        stem = name.rstrip("0123456789")
        if ours in _OF_SPACES and stem + "0" in unknown:  # A vector, with a column for each number.
            if _fits(_PATTERNS[ours], stem.rstrip("_.")):
                return [n for n in unknown if n != stem and n.rstrip("0123456789") == stem]
        elif _fits(_PATTERNS[ours], name) and (ours in _OF_SPACES or _is_scalar(values)):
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
    return next((n for n in unknown if _fits(pattern, n) and n[:-1] + "0" not in unknown), None)


def _by_values(
    table: Data, unknown: Data, missing: list[str], naming: Naming, batch: Batch
) -> Data:
    """Under any name, a twin of `obs` could be `new_obs`, and a column of booleans an end flag."""
    flags = [] if "dones" in table else [n for n in ("terminateds", "truncateds") if n in missing]
    if batch.episode is not None or table.keys() & {"new_obs", "t", *_MARKS}:
        flags = [name for name in flags if name != "truncateds"]
    seen = table["obs"]
    for name, values in unknown.items():
        is_twin = nests.row_shape(values) == nests.row_shape(seen) and not _is_scalar(seen)
        if "new_obs" in missing and is_twin and nests.same_types(values, seen):
            if _fits(_EARLIER_OBS, name):
                own = next(filter(batch.columns.__contains__, naming.names_of("obs")), "obs")
                return {"obs": name, "new_obs": naming.given.get("obs", own)}
            if not _fits(_OF_ANOTHER_STEP, name):
                return {"new_obs": name}
        is_flag = _is_scalar(values) and values.dtype == bool and name not in _PADDING
        if flags and is_flag and not (_could_be_ours(name) or _fits(_INDIRECT, name)):
            return {flags[0]: name}
    return {}


def _could_be_ours(name: str) -> bool:
    return any(_fits(pattern, name) for pattern in _PATTERNS.values())


def _is_scalar(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.size == len(values)


def _fits(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, _plain(name)) is not None


def _plain(name: str) -> str:
    """A name in lower case, with underscores between its words."""
    return re.sub(r"\W+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).lower()
