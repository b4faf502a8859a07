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


def autoreset_mode(mode: Any) -> str | None:
    """ "next_step", "same_step" or None, from those words or Gymnasium's `AutoresetMode`."""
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
    if hasattr(env, "agent_iter"):
        raise ValueError(
            "this env is turn-based, and StepReplay is for agents that move simultaneously. Use "
            "its parallel_env if it has one, or else MultiAgentEpisodeReplayBuffer"
        )
    settings = {"num_envs": getattr(env, "num_envs", getattr(base, "num_envs", None)), **given}
    if "agents" not in given and settings["num_envs"] is None:
        settings["agents"] = _agents_of(env)
    if "autoreset" not in given:
        settings["autoreset"] = _autoreset_of(env, base, settings["num_envs"] is not None)
    return settings


def _agents_of(env: Any) -> Any:
    if agents := list(getattr(env, "possible_agents", ())):
        return agents
    if hasattr(env, "agents") or callable(getattr(env, "action_space", None)):
        raise ValueError(
            "this env has no possible_agents; list all that can appear as agents=[...]"
        )
    return None


def _autoreset_of(env: Any, base: Any, is_vector: bool) -> Any:
    if not is_vector:
        from gymnasium import Wrapper, wrappers

        while isinstance(env, Wrapper) and not isinstance(env, wrappers.Autoreset):
            env = env.env
        return "next_step" if isinstance(env, wrappers.Autoreset) else None
    # The metadata is shared by all envs of a class, so a later vector env may have overwritten it.
    mode = getattr(base, "autoreset_mode", None) or getattr(env, "metadata", {}).get(
        "autoreset_mode"
    )
    if mode is None:
        raise ValueError(
            "this vector env does not say how it resets; give autoreset='next_step', "
            "'same_step' or None"
        )
    return mode
