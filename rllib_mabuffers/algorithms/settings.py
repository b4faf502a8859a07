"""Makes every setting of our configs take effect, or warns about it by name."""

import functools
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from ..compat import unread_settings
from ..compat.config_values import restore_types
from ..core import options, subclasses

_SET_BY_RLLIB = ("class", "simple_optimizer", "worker_index")


class CheckedConfig(AlgorithmConfig):
    """A config that warns of settings that are unknown or have no effect.

    It must come before RLlib's config among the bases, and a subclass's `validate` must call
    `_check_settings`.
    """

    def update_from_dict(self, config_dict: Any) -> Self:
        """As RLlib's. Values that have been through JSON or YAML get their types back."""
        super().update_from_dict(config_dict)
        restore_types(self, self._defaults())
        return self

    def get_state(self) -> dict[str, Any]:
        """As RLlib's, which drops every -1 as a retired setting, such as `v_min=-1`."""
        state: dict[str, Any] = super().get_state()
        defaults = vars(self._defaults())
        for name in vars(self).keys() - state.keys() - {"algo_class", "_is_frozen"}:
            if not unread_settings.is_retired(defaults.get(name)):
                state[name] = vars(self)[name]
        return state

    def _known_settings(self) -> set[str]:
        """This package's settings, without those that a subclass adds."""
        return set(vars(_default_config(subclasses.own_class(type(self)))))

    def _defaults(self) -> Any:
        kind: type = type(self)
        return _default_config(kind)

    def _check_settings(self) -> None:
        restore_types(self, self._defaults())
        if self.in_evaluation:  # It is a copy of a config that has been checked.
            return
        owner, values, known = type(self).__name__, vars(self), vars(self._defaults())
        retired = {
            name: "" for name, default in known.items() if unread_settings.is_retired(default)
        }
        ignored = retired | self._ignored_settings()
        for name, advice in ignored.items():
            if name not in _SET_BY_RLLIB and self._is_changed(name):
                self._warn_of_ignored(name, advice)
        for name, advice in self._ignored_replay_settings().items():
            if name in self.replay_buffer_config:
                self._warn_of_ignored(f"replay_buffer_config[{name!r}]", advice)
        others = [n for n in values if n[0] != "_" and n not in ignored and n not in _SET_BY_RLLIB]
        options.warn_of_unknown(owner, others, known)

    def _ignored_settings(self) -> dict[str, str]:
        """The settings that nothing reads, each with what to use instead."""
        new = self.enable_rl_module_and_learner
        return unread_settings.ON_EITHER_STACK | (
            unread_settings.ON_THE_DEFAULT_STACK if new else unread_settings.ON_THE_OLD_STACK
        )

    def _ignored_replay_settings(self) -> dict[str, str]:
        """The keys of `replay_buffer_config` that nothing reads, each with what to use instead."""
        return dict(unread_settings.IN_ANY_REPLAY_CONFIG)

    def _is_changed(self, name: str) -> bool:
        """Whether a setting differs from this package's default, which a subclass may change."""
        default = vars(_default_config(subclasses.own_class(type(self)))).get(name)
        return bool(_plain(vars(self).get(name, default)) != _plain(default))

    def _warn_of_ignored(self, name: str, advice: str) -> None:
        stack = "default" if self.enable_rl_module_and_learner else "old"
        message = f"{type(self).__name__} ignores {name} on RLlib's {stack} API stack. {advice}"
        warnings.warn(message.strip(), stacklevel=2)


class ReplayChanges:
    """Notices when `replay_buffer_config` is changed after the buffer was built from it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._seen = _comparable(given)

    def warn(self, given: Mapping[str, Any], followed: Collection[str] = ()) -> None:
        """Warn of the keys that have changed since the last call, except those `followed`."""
        before, self._seen = self._seen, _comparable(given)
        for key in sorted(before.keys() | self._seen.keys()):
            if key not in followed and before.get(key) != self._seen.get(key):
                hint = " Give it as a schedule, [[step, value], ...]." * key.endswith(
                    ("beta", "_share")
                )
                warnings.warn(
                    f"The change to replay_buffer_config[{key!r}] has no effect, because the "
                    f"buffer has been built.{hint}",
                    stacklevel=2,
                )


def _comparable(given: Mapping[str, Any]) -> Any:
    """Demonstrations may be large arrays, so only their identity is compared."""
    is_path = isinstance(source := given.get("demonstrations"), str | os.PathLike)
    return _plain({**given, "demonstrations": source if is_path else id(source)})


@functools.cache
def _default_config(kind: type) -> Any:
    return kind()


def _plain(value: Any) -> Any:
    """A copy for comparing. It has lists for all sequences, and lacks RLlib's private keys."""
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items() if not str(key).startswith("_")}
    if isinstance(value, list | tuple):
        return [_plain(own) for own in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
