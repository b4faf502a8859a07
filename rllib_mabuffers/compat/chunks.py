"""Reads RLlib's episode chunks as arrays, agent by agent."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ..core import Array, Data, chunks, nests, observations, refusals
from .endings import has_false_terminations
from .env_steps import env_steps
from .modules import StoredModules

OUTPUT = "extra_model_outputs/"
"""Starts the name of the column that holds an extra model output."""

STATE_OUT = OUTPUT + "state_out"

_ARRAY_SPACES, _ARRAYS = (gym.spaces.Box, gym.spaces.Discrete), (np.ndarray, np.number)
_MALFORMED = (LookupError, TypeError, RecursionError, ValueError)


def label(module: Hashable) -> str:
    """Names a module in a message."""
    return f"module {module!r}"


def read_chunks(episodes: Any, stored: StoredModules) -> list[chunks.EpisodeChunk]:
    """What `add` was given, an episode or several, less the agents that are not stored.

    Each agent's group is its own module. `StoredModules.rehomed` applies `store_others_as`.
    """
    found = []
    for episode in _in_order(episodes):
        if type(episode) is chunks.EpisodeChunk:  # The collector's.
            if stored.modules_to_store:
                kept = [own for own in episode.agents if stored.home_of(own.group) is not None]
                episode = episode._replace(agents=kept)
            found.append(episode)
            continue
        if isinstance(episode, SingleAgentEpisode):
            agents, whole = [(episode, episode.agent_id, episode.module_id)], None
        elif isinstance(episode, MultiAgentEpisode):
            pairs, whole = episode.agent_episodes.items(), episode
            agents = [(own, agent, _module_of(episode, agent)) for agent, own in pairs]
        elif isinstance(episode, SampleBatch | MultiAgentBatch):
            raise ValueError(
                "this buffer stores episodes, but got a batch, as RLlib's old API stack makes "
                "them. Use rllib_mabuffers.MultiAgentReplayBuffer or "
                "rllib_mabuffers.MultiAgentPrioritizedReplayBuffer"
            )
        else:
            raise ValueError(f"expected episodes, got {type(episode).__name__}")
        kept, timed_out = [], whole is not None and has_false_terminations(whole)
        for own, agent, module in agents:
            module = DEFAULT_MODULE_ID if module is None else module
            if stored.home_of(module) is not None:
                steps = _agent_steps(own, agent, module, whole)
                corrected = timed_out and steps.truncated
                kept.append(steps._replace(terminated=False) if corrected else steps)
        ending = episode.is_done, bool(episode.is_terminated) and not timed_out
        found.append(chunks.EpisodeChunk(episode.id_, max(0, len(episode)), *ending, kept))
    return found


def _in_order(episodes: Any) -> Iterable[Any]:
    """A set, which RLlib's offline algorithms pass, is ordered so that an episode's chunks join."""
    if isinstance(episodes, Set):
        return sorted(episodes, key=_start_of)
    is_one = isinstance(episodes, SingleAgentEpisode | MultiAgentEpisode | Mapping | str)
    return episodes if isinstance(episodes, Iterable) and not is_one else [episodes]


def _start_of(episode: Any) -> int:
    return int(getattr(episode, "env_t_started", getattr(episode, "t_started", 0)))


def _module_of(episode: MultiAgentEpisode, agent: Hashable) -> Hashable:
    """As `module_for`, which would write into the episode."""
    module: Hashable = episode.agent_episodes[agent].module_id
    if module is None:
        module = episode.agent_to_module_mapping_fn(agent, episode)
    return module


def _agent_steps(own: SingleAgentEpisode, agent: Any, module: Any, whole: Any) -> chunks.AgentSteps:
    rows, data, end = len(own), Data(), Data()
    if rows:
        try:
            data, end = _columns(own, rows)
        except ValueError as error:
            raise refusals.located(label(module), error) from None
    ending = bool(own.is_terminated), bool(own.is_truncated)
    regular = whole is None or rows in (0, len(whole))
    steps = np.arange(rows) if regular else env_steps(whole, agent, rows)
    spaces = own.observation_space, own.action_space
    return chunks.AgentSteps(module, agent, own.t_started, rows, data, end, *ending, steps, spaces)


def _columns(own: SingleAgentEpisode, rows: int) -> tuple[Data, Data]:
    obs = _newest("obs", own.observations, rows + 1, own.observation_space)
    infos = nests.objects(own.infos.data[-rows - 1 :])
    data = {
        "obs": nests.select(obs, slice(-1)),
        "actions": _newest("actions", own.actions, rows, own.action_space),
        "rewards": _rewards(own.rewards, rows),
        "infos": infos[:-1],
    }
    for name, values in own.extra_model_outputs.items():
        data[OUTPUT + name] = _newest(name, values, rows)
    if OUTPUT + "n_step" in data:  # A sample's weights are importance weights, not priorities.
        data.pop(OUTPUT + "weights", None)
        if np.any(data.pop(OUTPUT + "n_step") != 1):
            raise ValueError(
                "column 'n_step' shows returns over several steps, which cannot be stored as "
                "single steps; sample with n_step=1 to copy a buffer"
            )
    return data, {"obs": nests.select(obs, slice(-1, None)), "infos": infos[-1:]}


def _rewards(buffer: Any, rows: int) -> Array:
    rewards = _newest("rewards", buffer, rows)
    if type(rewards) is np.ndarray and rewards.dtype == object:  # Some may be arrays of one.
        rewards = np.concatenate([nests.as_array(reward).ravel() for reward in rewards])
    if type(rewards) is not np.ndarray or rewards.size != rows or rewards.dtype.kind not in "biuf":
        raise ValueError("column 'rewards' must have one number a step")
    return rewards.astype(np.float64, copy=False).ravel()


def _newest(name: str, buffer: Any, count: int, space: Any = None) -> Any:
    """The last `count` values of a lookback buffer, whether it holds a list or arrays."""
    held = buffer.data
    if type(held) is np.ndarray and len(held) >= count:
        return held[-count:]
    if isinstance(held, list):
        values = column(name, held[-count:], space)
    else:
        try:
            values = nests.select(nests.as_values(held), slice(-count, None))
        except _MALFORMED as error:
            raise _refusal(name, error) from None
    for leaf in nests.leaves(values):
        if len(leaf) != count:
            raise ValueError(f"column {name!r} has {len(leaf)} values, expected {count}")
    return values


def column(name: str, items: Sequence[Any], space: Any = None) -> Any:
    """Values of `space`, if that is known, as the column `name`."""
    if type(space) in _ARRAY_SPACES and items and isinstance(items[0], _ARRAYS):  # It is usual.
        try:
            if (values := np.array(items)).dtype == items[0].dtype:
                return values
        except ValueError:
            pass
    try:
        return _stacked(list(items), space)
    except _MALFORMED as error:
        raise _refusal(name, error) from None


def _refusal(name: str, error: Exception) -> ValueError:
    if isinstance(error, LookupError | TypeError):
        return ValueError(f"column {name!r} changes its structure within an episode")
    problem = "is nested too deep" if isinstance(error, RecursionError) else error
    return ValueError(f"column {name!r} {problem}")


def _stacked(items: list[Any], space: Any) -> Any:
    if space is not None and observations.varies(space):
        return nests.objects(items)
    if items and isinstance(first := items[0], dict | tuple):
        if not first or any(len(item) != len(first) for item in items):
            if space is None and all(isinstance(item, tuple) for item in items):
                return nests.objects(items)
            if first:
                raise LookupError
        if isinstance(first, dict):
            return {
                k: _stacked([item[k] for item in items], observations.member(space, k))
                for k in first
            }
        members = enumerate(zip(*items, strict=True))
        return tuple(
            _stacked(list(own), observations.member(space, place)) for place, own in members
        )
    values = nests.as_values(items)
    if space is not None and values.dtype == object and getattr(space, "shape", None):
        raise ValueError(f"has rows of several shapes, expected {list(space.shape)}")
    return values
