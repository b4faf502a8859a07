"""Reads a buffer's settings from a Gymnasium or PettingZoo env."""

import enum
from collections.abc import Mapping
from typing import Any

_MODES = {
    "nextstep": "next_step",
    "samestep": "same_step",
    "disabled": None,
    "none": None,
    "null": None,
}


class _NotGiven:
    def __repr__(self) -> str:
        return "<required with num_envs>"


NOT_GIVEN = _NotGiven()
_CHOICES = (
    "autoreset='next_step' if the step after an ending is a reset, as in Gymnasium 1 and EnvPool; "
    "'same_step' if the ending step resets, as in Gymnasium 0.29, Stable-Baselines3 and Isaac Lab; "
    "or None if you reset the envs yourself"
)


def autoreset_mode(mode: Any, num_envs: Any) -> str | None:
    """ "next_step", "same_step" or None, from those words or Gymnasium's `AutoresetMode`."""
    if mode is NOT_GIVEN:
        if num_envs is not None:
            raise ValueError(
                f"with num_envs, use StepReplay.for_env or say how the envs reset: give {_CHOICES}"
            )
        return None
    word = str(mode.value if isinstance(mode, enum.Enum) else mode)
    word = word.strip().lower().replace("_", "").replace("-", "")
    if word not in _MODES:
        raise ValueError(f"autoreset must be 'next_step', 'same_step' or None, got {mode!r}")
    return _MODES[word]


def settings_of(env: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`num_envs`, `agents` and `autoreset` for `env`, unless they are `given`."""
    base = getattr(env, "unwrapped", env)
    if not callable(getattr(env, "step", None)):
        raise ValueError(f"for_env takes an env first and then the capacity, got {env!r}")
    num_envs = getattr(env, "num_envs", getattr(base, "num_envs", None))
    settings = {"num_envs": num_envs, **given}
    if "agents" not in given:
        agents = _agents_of(env) if num_envs is None else getattr(base, "possible_agents", None)
        settings["agents"] = agents or None
    if "autoreset" not in given and num_envs is not None:
        settings["autoreset"] = _mode_of_vector_env(env, base)
    elif "autoreset" not in given and settings["num_envs"] is None:
        settings["autoreset"] = _mode_of_single_env(env)
    return settings


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def may_go_on_after_endings(env: Any) -> bool:
    """ALE's vector env does with `life_loss_info=True`, and does not tell whether that is set."""
    kinds = type(getattr(env, "unwrapped", env)).__mro__
    return any(kind.__name__ == "AtariVectorEnv" for kind in kinds)


def _agents_of(env: Any) -> Any:
    if agents := list(getattr(env, "possible_agents", ())):
        return agents
    if hasattr(env, "agents") or callable(getattr(env, "action_space", None)):
        raise ValueError(
            "this env has no possible_agents; list all that can appear as agents=[...]"
        )
    return None


def _mode_of_single_env(env: Any) -> str | None:
    from gymnasium import Wrapper, wrappers

    while isinstance(env, Wrapper) and not isinstance(env, wrappers.Autoreset):
        env = env.env
    return "next_step" if isinstance(env, wrappers.Autoreset) else None


def _mode_of_vector_env(env: Any, base: Any) -> Any:
    # Stable-Baselines3's envs have this method. Their metadata is that of a single env's class, in
    # which any of Gymnasium's vector envs may have noted its own mode. So that comes last.
    if hasattr(env, "env_is_wrapped"):
        return "same_step"
    metadata = getattr(env, "metadata", None) or {}
    if (mode := getattr(base, "autoreset_mode", None) or metadata.get("autoreset_mode")) is None:
        raise ValueError(f"this vector env does not say how it resets; give {_CHOICES}")
    return mode
