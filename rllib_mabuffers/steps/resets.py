"""Makes the steps at an episode's end what the `autoreset` mode says they are, or refuses them."""

import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import STATE, Array, Data, VectorStep, chunks, nests, observations
from .infos import FINAL_OBS, Infos
from .values import SCHEMA, following

Notes = dict[int, dict[tuple[str, int], int]]
"""By env, what its last step leaves for the next one to check, under a name and an agent's place.

A note is the checksum of a value that may belong to the next episode, or else under `_GAME`, which
game ALE was playing.
"""
_GAME = nests.PRIVATE + "game"
_TIME_LIMIT = "TimeLimit.truncated"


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
        self.notes: Notes = {}
        self.needs_infos = False

    def reads(self, infos: Any) -> bool:
        """Whether a step with these infos needs a `review` if it ends an episode."""
        return infos is not None or self.needs_infos or self._mode == "same_step"

    def review(
        self, step: VectorStep, infos: Infos, env_ids: Sequence[int], ended: Array | None
    ) -> tuple[VectorStep, Notes]:
        """`step` with its episodes' last values, and the `notes` that hold once it is stored.

        Args:
            env_ids: The id of each of the step's envs.
            ended: For a team, by env and agent, whether the agent had ended before this step.
        """
        notes = dict(self.notes)
        due = {
            env: notes.pop(id_) for env, id_ in enumerate(env_ids if notes else ()) if id_ in notes
        }
        done, new = step.done.nonzero()[0].tolist(), Notes()
        if self._agents is None and infos.may_have([_TIME_LIMIT]):
            _check_time_limits(step, infos, done)
        if self._mode == "same_step":
            self._check_last_values(step, due)
            new = self._take_final_values(step, infos, ended)
        elif infos.may_have(FINAL_OBS):
            self._refuse_final_observations(step, infos, ended)
        if self._mode == "next_step":
            step, new = self._follow_games(step, infos, done, due)
        return step, notes | {env_ids[env]: note for env, note in new.items()}

    def dump(self) -> list[list[Any]]:
        return [[env, *key, n] for env, note in self.notes.items() for key, n in note.items()]

    @staticmethod
    def restored(dump: list[list[Any]]) -> Notes:
        notes = Notes()
        for env, name, place, number in dump:
            notes.setdefault(int(env), {})[str(name), int(place)] = int(number)
        return notes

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
                    notes.setdefault(env, {})[pair.name, place] = checksum
            if finals:
                after = _patched(pair.name, pair.holder[pair.key], finals)
                pair.holder[pair.key] = following(pair.name, pair.before, after, len(pair.envs))
        return notes

    def _check_last_values(self, step: VectorStep, due: Notes) -> None:
        """Refuse an episode that starts from the very value with which the last was said to end."""
        are_same: dict[tuple[int, str], bool] = {}
        for pair in _pairs(step) if due else ():
            for row in np.flatnonzero(np.isin(pair.envs, list(due))).tolist():
                env, place = pair.envs.item(row), pair.places.item(row)
                if (noted := due[env].get((pair.name, place))) is not None:
                    is_same = noted == _checksum(pair.before, row)
                    are_same[env, pair.name] = is_same and are_same.get((env, pair.name), True)
        for (_, name), is_same in are_same.items():
            if is_same:
                raise ValueError(_NO_FINAL_VALUE.format(name))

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
                        "autoreset='same_step'"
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

    def _follow_games(
        self, step: VectorStep, infos: Infos, done: list[int], due: Notes
    ) -> tuple[VectorStep, Notes]:
        """Keep the step after an ending if ALE is still playing the same game."""
        if (games := infos.games()) is None:
            if self.needs_infos or due:
                raise ValueError(
                    "ALE's vector env may go on without a reset after a lost life, which only its "
                    "infos show. Pass add the infos that the env returned"
                )
            return step, {}
        restarts = np.zeros(len(step.done), bool)
        for env, note in due.items():
            restarts[env] = note.get((_GAME, 0)) == games[env]
        return step._replace(restarts=restarts), {env: {(_GAME, 0): games[env]} for env in done}


_NO_FINAL_OBS = (
    "an episode ended, but infos['final_obs'] does not have its last observation, which "
    "autoreset='same_step' needs. Pass add the infos that the env returned, and in Isaac Lab set "
    "compute_final_obs=True. An env that has none there resets in the next step, or not by itself"
)
_NO_FINAL_VALUE = (
    "this episode starts from the very {0} with which the last one reached its time limit, so that "
    "new_{0} was taken after the reset. With autoreset='same_step', pass an episode's last {0} as "
    "infos['final_{0}']"
)


def _pairs(step: VectorStep) -> Iterator[_Pair]:
    """The observations, the states, and the further columns that have a value after the step."""
    for group, (lanes, data, end) in step.by_group.items():
        envs, places = np.divmod(lanes, step.endings.shape[1] + 1)
        yield _Pair("state" if group == STATE else "obs", data["obs"], end, "obs", envs, places)
        for after, name in SCHEMA.pairs(data).items():
            if name not in ("actions", "rewards"):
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
    patched, expected = nests.map_leaves(np.array, given), nests.row_shape(given)
    for row, final in finals.items():
        if (found := nests.map_leaves(lambda leaf: list(leaf.shape), final)) != expected:
            raise ValueError(f"infos['final_{name}'] has shape {found}, but new_{name} {expected}")
        patched = nests.map_leaves(_holding, patched, final)
        nests.assign(patched, row, final)
    return patched


def _holding(values: Array, final: Array) -> Array:
    """`values` in a dtype that also holds `final`, where a cast would not just round."""
    if np.can_cast(final.dtype, values.dtype, "safe") or values.dtype.kind == "f":
        return values
    return values.astype(np.result_type(values, final))


def _checksum(values: Any, row: int) -> int:
    """Of one row. It does not depend on the numbers' dtype, and passes over Python objects."""
    checksum = 0
    for leaf in nests.leaves(nests.select(values, slice(row, row + 1))):
        if not leaf.dtype.hasobject:
            plain = leaf.astype(np.float64) if leaf.dtype.kind in "biuf" else leaf
            checksum = zlib.crc32(plain.tobytes(), checksum)
    return checksum
