"""Makes the steps at an episode's end what the `autoreset` mode says they are, or refuses them."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import STATE, Array, Data, Dump, VectorStep, chunks, nests, observations
from .infos import FINAL_OBS, Infos, tells_of_games
from .values import SCHEMA, following

Notes = dict[int, dict[tuple[str, int], int]]
"""By env, what its last step leaves for the next one to check, under a name and an agent's place.

A note is the checksum of a value that may belong to the next episode, or else under `_GAME`, which
game ALE was playing.
"""
_GAME = nests.PRIVATE + "game"
_TIME_LIMIT = "TimeLimit.truncated"
_MOST_REPEATS = 10
"""A mask may be the same at one episode's end and the next one's start, but not so much more often
than it differs."""


class _Pair(NamedTuple):
    """One group's rows of a value that a step has both before and after it."""

    name: str
    before: Any
    holder: Data
    key: str
    """The value after the step is ``holder[key]``."""
    envs: Array
    places: Array


class Resets:
    """Reviews the steps that end an episode, and those that follow them.

    Attributes:
        needs_infos: The env is ALE's vector env, which may go on without a reset after a lost life.
    """

    def __init__(self, mode: str | None, agents: Sequence[Hashable] | None) -> None:
        self._mode, self._agents = mode, agents
        self._notes: Notes = {}
        self.needs_infos = False
        self._repeats: dict[str, int] = {}
        """By column, how often an episode began with the last one's last value, less a multiple of
        how often it did not. It is not saved."""

    def reviews(self, step: VectorStep, infos: Any) -> bool:
        """A quick test of whether `review` could refuse or change anything."""
        is_same_step = self._mode == "same_step"
        if self._notes or (is_same_step and tells_of_games(infos)):
            return True
        reads_endings = infos is not None or self.needs_infos or is_same_step
        return reads_endings and bool(np.count_nonzero(step.done))

    def review(
        self, step: VectorStep, infos: Infos, env_ids: Sequence[int], ended: Array | None
    ) -> tuple[VectorStep, Callable[[], None]]:
        """`step` with its episodes' last values, and what to call once it is stored.

        Args:
            env_ids: The id of each of the step's envs.
            ended: For a team, by env and agent, whether the agent had ended before this step.
        """
        notes = dict(self._notes)
        due = {
            env: notes.pop(id_) for env, id_ in enumerate(env_ids if notes else ()) if id_ in notes
        }
        done, new, repeats = step.done.nonzero()[0].tolist(), Notes(), self._repeats
        if self._agents is None and infos.may_have([_TIME_LIMIT]):
            _check_time_limits(step, infos, done)
        games, plays_on = self._follow_games(infos, due, len(step.done))
        if self._mode == "same_step":
            repeats = self._check_last_values(step, due)
            # ALE leaves `final_obs` unfilled where it has not reset.
            new = self._take_final_values(step._replace(done=step.done * ~plays_on), infos, ended)
        elif infos.may_have(FINAL_OBS):
            self._refuse_final_observations(step, infos, ended)
        if games and self._mode == "next_step":
            step, games = step._replace(restarts=plays_on), {env: games[env] for env in done}
        for env, game in games.items():
            new.setdefault(env, {})[_GAME, 0] = game

        def commit() -> None:
            self._notes = notes | {env_ids[env]: note for env, note in new.items()}
            self._repeats = repeats

        return step, commit

    def forget(self, env_ids: Array) -> None:
        """These envs were reset by hand, so their next step has nothing to be checked against."""
        for env in env_ids.tolist():
            self._notes.pop(env, None)

    def dump(self) -> Dump:
        notes = [[env, *key, n] for env, note in self._notes.items() for key, n in note.items()]
        entries = {"notes": notes, "needs_infos": self.needs_infos}
        return {name: value for name, value in entries.items() if value}

    def stage_restore(self, dump: Dump) -> Callable[[], None]:
        notes = Notes()
        for env, name, place, number in dump.get("notes", []):
            notes.setdefault(int(env), {})[str(name), int(place)] = int(number)
        needs_infos = self.needs_infos or bool(dump.get("needs_infos"))

        def commit() -> None:
            self._notes, self.needs_infos = notes, needs_infos

        return commit

    def _take_final_values(self, step: VectorStep, infos: Infos, ended: Array | None) -> Notes:
        """Put the values from `infos` into `step`. Returns notes on those that it lacks."""
        notes = Notes()
        for pair in _pairs(step) if step.done.any() else ():
            finals = {}
            for row, env, place, final in self._finals(pair, step, infos, ended):
                endings = step.endings[env] if pair.name == "state" else step.endings[env, place]
                if final is not None:
                    finals[row] = final
                elif pair.name == "obs":
                    raise ValueError(_NO_FINAL_OBS)
                elif (endings == chunks.TRUNCATED).any():
                    checksum = _checksum(pair.holder[pair.key], row)
                    if checksum != _checksum(pair.before, row):  # A constant value shows nothing.
                        notes.setdefault(env, {})[pair.name, place] = checksum
            if finals:
                after = _patched(pair.name, pair.holder[pair.key], finals)
                pair.holder[pair.key] = following(pair.name, pair.before, after, len(pair.envs))
        return notes

    def _check_last_values(self, step: VectorStep, due: Notes) -> dict[str, int]:
        """Refuse episodes that start from the very values with which the last were said to end.

        Returns the new `_repeats`.
        """
        repeats = dict(self._repeats)
        for name in {name for note in due.values() for name, _ in note} - {_GAME}:
            are_same: dict[int, bool] = {}
            weight = _MOST_REPEATS
            for pair in (pair for pair in _pairs(step) if pair.name == name):
                weight = 1 if name != "state" and _is_discrete(pair.before) else weight
                for row in np.flatnonzero(np.isin(pair.envs, list(due))).tolist():
                    env, place = pair.envs.item(row), pair.places.item(row)
                    if (noted := due[env].get((name, place))) is not None:
                        is_same = noted == _checksum(pair.before, row)
                        are_same[env] = is_same and are_same.get(env, True)
            changes = (weight if is_same else -_MOST_REPEATS for is_same in are_same.values())
            repeats[name] = repeats.get(name, 0) + sum(changes)
            if repeats[name] >= _MOST_REPEATS:
                raise ValueError(_NO_FINAL_VALUE.format(name))
        return repeats

    def _refuse_final_observations(
        self, step: VectorStep, infos: Infos, ended: Array | None
    ) -> None:
        """They show that the env resets at once. Its user may have put them into `new_obs`."""
        for pair in (pair for pair in _pairs(step) if pair.name == "obs"):
            for row, _, _, final in self._finals(pair, step, infos, ended):
                if final is None:
                    continue
                given = nests.select(pair.holder[pair.key], slice(row, row + 1))
                final = nests.select(final, None)
                if self._mode is not None or not observations.same_rows(given, final).all():
                    raise ValueError(
                        "infos has an episode's final observation, so this env resets in the same "
                        f"step, but the buffer has autoreset={self._mode!r}. Give "
                        "autoreset='same_step'. Or, if you put the final observations into new_obs "
                        "yourself, leave out infos"
                    )

    def _finals(
        self, pair: _Pair, step: VectorStep, infos: Infos, ended: Array | None
    ) -> Iterator[tuple[int, int, int, Any]]:
        """For each row that ends an episode: its index, env, place, and final value or None."""
        keys = FINAL_OBS if pair.name == "obs" else [f"final_{pair.name}"]
        of_agents = ended is not None and pair.name != "state"
        for row in step.done[pair.envs].nonzero()[0].tolist():
            env, place = pair.envs.item(row), pair.places.item(row)
            if ended is None or not (of_agents and ended[env, place] and step.endings[env, place]):
                final = infos.find(keys, env, place if of_agents else None)
                yield row, env, place, None if final is None else nests.as_values(final)

    def _follow_games(self, infos: Infos, due: Notes, envs: int) -> tuple[dict[int, int], Array]:
        """By env, the game that ALE is playing, and whether that is the one noted a step ago."""
        games = dict(enumerate(infos.games())) if self._mode else {}
        was_noted = any((_GAME, 0) in note for note in due.values())
        if not games and (was_noted or (self.needs_infos and self._mode)):
            raise ValueError(
                "ALE's vector env may go on without a reset after a lost life, which only its "
                "infos show. Pass add the infos that the env returned"
            )
        plays_on = np.zeros(envs, bool)
        for env, note in due.items() if games else ():
            plays_on[env] = note.get((_GAME, 0)) == games[env]
        return games, plays_on


_NO_FINAL_OBS = (
    "an episode ended, but infos['final_obs'] does not have its last observation, which "
    "autoreset='same_step' needs. Pass add the infos that the env returned, and in Isaac Lab set "
    "compute_final_obs=True. An env that has none there resets in the next step, or not by itself"
)
_NO_FINAL_VALUE = (
    "this episode starts from the very {0} with which the last one reached its time limit, so that "
    "new_{0}, which is stored, seems to have been taken after the reset. With "
    "autoreset='same_step', pass an episode's last {0} as infos['final_{0}']"
)


def _pairs(step: VectorStep) -> Iterator[_Pair]:
    """The observations, the states, and the further columns that have a value after the step."""
    for group, (lanes, data, end) in step.by_group.items():
        envs, places = np.divmod(lanes, step.endings.shape[1] + 1)
        yield _Pair("state" if group == STATE else "obs", data["obs"], end, "obs", envs, places)
        for after, name in SCHEMA.observed_pairs(data).items():
            yield _Pair(name, data[name], data, after, envs, places)


def _check_time_limits(step: VectorStep, infos: Infos, done: list[int]) -> None:
    for env in done:
        if step.endings[env, 0] & chunks.TERMINATED and infos.find([_TIME_LIMIT], env):
            raise ValueError(
                f"terminateds is set, but infos[{_TIME_LIMIT!r}] says that this is a time limit. "
                "Give those flags as truncateds, and dones & ~truncateds as terminateds"
            )


def _patched(name: str, given: Any, finals: dict[int, Any]) -> Any:
    """A copy of the rows `given`, with `finals` in place of some."""
    expected = nests.row_shape(given)
    for final in finals.values():
        if (found := nests.map_leaves(lambda leaf: list(leaf.shape), final)) != expected:
            raise ValueError(f"infos['final_{name}'] has shape {found}, but new_{name} {expected}")
    stacked = nests.map_leaves(lambda *rows: np.stack(rows), *finals.values())
    if any(nests.leaves(nests.map_leaves(_is_rescaled, given, stacked))):
        raise ValueError(
            f"infos['final_{name}'] has bytes, but new_{name} has fractions. Transform the "
            "final values in the same way"
        )
    patched = nests.map_leaves(_copy_holding, given, stacked)
    nests.assign(patched, list(finals), stacked)
    return patched


def _is_rescaled(given: Array, final: Array) -> bool:
    return final.dtype == np.uint8 and given.dtype.kind == "f" and bool((given % 1 > 0).any())


def _is_discrete(values: Any) -> bool:
    leaves = nests.leaves(values)
    return all(leaf.dtype.kind != "f" or np.isin(leaf, (0, 1)).all() for leaf in leaves)


def _copy_holding(values: Array, final: Array) -> Array:
    """A copy of `values` in a dtype that also holds `final`, where a cast would not just round."""
    if np.can_cast(final.dtype, values.dtype, "safe") or values.dtype.kind == "f":
        return values.copy()
    return values.astype(np.result_type(values, final))


def _checksum(values: Any, row: int) -> int:
    """Of one row. It does not depend on the numbers' dtype, and passes over Python objects."""
    checksum = 0
    for leaf in nests.leaves(nests.select(values, slice(row, row + 1))):
        if not leaf.dtype.hasobject:
            plain = leaf.astype(np.float64) if leaf.dtype.kind in "biuf" else leaf
            checksum = zlib.crc32(plain.tobytes(), checksum)
    return checksum
