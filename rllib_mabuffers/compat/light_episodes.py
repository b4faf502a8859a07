"""A sampled transition as a `SingleAgentEpisode` that builds its buffers only when it must.

An ordinary episode is some fifteen objects. Making them, reading them back and collecting them as
garbage would take half of a training step.
"""

from collections import UserDict
from typing import Any, NamedTuple

from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from .episodes import EpisodeMaker

_STEP, _NEXT = slice(0, 1), slice(1, 2)
_EAGER = {
    "id_", "agent_id", "module_id", "multi_agent_episode_id", "t", "t_started",
    "is_terminated", "is_truncated",
}  # fmt: skip


class Transitions(NamedTuple):
    """A sample's columns, as lists of rows."""

    make: EpisodeMaker
    obs: list[Any]
    new_obs: list[Any]
    actions: list[Any]
    rewards: list[Any]
    infos: tuple[list[Any], list[Any]] | None
    outputs: dict[str, list[Any]]

    def lists(self, row: int) -> tuple[Any, ...]:
        """The observations, infos, actions, rewards and outputs of one transition's episode."""
        infos = [own[row] for own in self.infos] if self.infos else [{}, {}]
        outputs = {name: [values[row]] for name, values in self.outputs.items()}
        seen = [self.obs[row], self.new_obs[row]]
        return seen, infos, [self.actions[row]], [self.rewards[row]], outputs


class LightEpisode(SingleAgentEpisode):
    """Answers what RLlib's default connector asks from one row of shared `Transitions`.

    On any other use of its data, copying and pickling included, it turns into a plain
    `SingleAgentEpisode`. Its ids, `t`, `t_started` and end flags remain to be set.
    """

    # An object can change its class only if both have the same slots, so two are borrowed.
    __slots__ = ()
    _shared: Any = SingleAgentEpisode.observations
    _row: Any = SingleAgentEpisode.actions

    def __init__(self, shared: Transitions, row: int) -> None:
        self._shared, self._row = shared, row

    def get_observations(self, indices: Any = None, **options: Any) -> Any:
        if not options and _is(indices, _STEP):
            return [self._shared.obs[self._row]]
        if not options and _is(indices, _NEXT):
            return [self._shared.new_obs[self._row]]
        return self._plain().get_observations(indices, **options)

    def get_actions(self, indices: Any = None, **options: Any) -> Any:
        if not options and _is(indices, _STEP):
            return [self._shared.actions[self._row]]
        return self._plain().get_actions(indices, **options)

    def get_rewards(self, indices: Any = None, **options: Any) -> Any:
        if not options and _is(indices, _STEP):
            return [self._shared.rewards[self._row]]
        return self._plain().get_rewards(indices, **options)

    def get_extra_model_outputs(self, key: str, indices: Any = None, **options: Any) -> Any:
        if not options and _is(indices, _STEP):
            return [self._shared.outputs[key][self._row]]
        return self._plain().get_extra_model_outputs(key, indices, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> SingleAgentEpisode:
        shared, row = self._shared, self._row
        self.__class__ = SingleAgentEpisode
        shared.make.fill(self, *shared.lists(row), 0)
        return self


class _Outputs(UserDict[str, Any]):
    """A light episode's `extra_model_outputs`. Anything but `keys` goes to the plain episode's."""

    def __init__(self, episode: LightEpisode) -> None:
        self._episode = episode

    @property
    def data(self) -> Any:  # type: ignore[override]
        episode = self._episode
        return (episode._plain() if type(episode) is LightEpisode else episode).extra_model_outputs

    def keys(self) -> Any:
        episode = self._episode
        return (episode._shared.outputs if type(episode) is LightEpisode else self.data).keys()

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.data,)


def _is(indices: Any, wanted: slice) -> bool:
    return type(indices) is slice and indices == wanted


def _deferred(name: str) -> property:
    return property(
        _Outputs if name == "extra_model_outputs" else lambda own: getattr(own._plain(), name),
        lambda episode, value: setattr(episode._plain(), name, value),
    )


for _name in set(SingleAgentEpisode.__slots__) - _EAGER:
    setattr(LightEpisode, _name, _deferred(_name))
