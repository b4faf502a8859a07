"""Reads RLlib's episode chunks as arrays, agent by agent."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ..core.data import Array, Data, as_values, leaves, objects, select
from ..core.errors import located

OUTPUT = "extra_model_outputs/"
"""Starts the name of the column that holds an extra model output."""

TERMINATED, TRUNCATED = 1, 2


class Piece(NamedTuple):
    """One agent's steps in a chunk. It may have none, and only say how the agent ended."""

    module: Hashable
    agent: Hashable
    t_started: int
    rows: int
    data: Data
    end: Data
    """The observation and infos after the last step."""
    ending: int
    env_steps: Array
    """For each row, the chunk's env step in which it was completed."""
    spaces: tuple[Any, Any]


class Chunk(NamedTuple):
    """Consecutive env steps of one episode. It still refers to the caller's arrays."""

    episode: Hashable
    steps: int
    done: bool
    pieces: list[Piece]


def label(module: Hashable) -> str:
    """Names a module in a message."""
    return f"module {module!r}"


def read_chunks(episodes: Any) -> list[Chunk]:
    """What `add` was given: an episode or a list of them."""
    chunks = []
    for episode in episodes if isinstance(episodes, list | tuple) else [episodes]:
        if isinstance(episode, SingleAgentEpisode):
            pieces = [_piece(episode, episode.agent_id, episode.module_id, None)]
        elif isinstance(episode, MultiAgentEpisode):
            pieces = [
                _piece(own, agent, _module_of(episode, agent), episode)
                for agent, own in episode.agent_episodes.items()
            ]
        elif isinstance(episode, SampleBatch | MultiAgentBatch):
            raise ValueError(
                "this buffer stores episodes, but got a batch, as RLlib's old API stack makes "
                "them. Use rllib_mabuffers.MultiAgentReplayBuffer or "
                "rllib_mabuffers.MultiAgentPrioritizedReplayBuffer"
            )
        else:
            raise ValueError(f"expected episodes, got {type(episode).__name__}")
        chunks.append(Chunk(episode.id_, max(0, len(episode)), episode.is_done, pieces))
    return chunks


def _module_of(episode: MultiAgentEpisode, agent: Hashable) -> Hashable:
    """As `module_for`, which would write into the episode."""
    module: Hashable = episode.agent_episodes[agent].module_id
    if module is None:
        module = episode.agent_to_module_mapping_fn(agent, episode)
    return module


def _piece(own: SingleAgentEpisode, agent: Any, module: Any, whole: Any) -> Piece:
    module = DEFAULT_MODULE_ID if module is None else module
    rows, data, end = len(own), Data(), Data()
    if rows:
        try:
            data, end = _columns(own, rows)
        except ValueError as error:
            raise located(label(module), error) from None
    ending = TERMINATED * bool(own.is_terminated) + TRUNCATED * bool(own.is_truncated)
    regular = whole is None or rows in (0, len(whole))
    env_steps = np.arange(rows) if regular else _env_steps(whole, agent, rows)
    spaces = own.observation_space, own.action_space
    return Piece(module, agent, own.t_started, rows, data, end, ending, env_steps, spaces)


def _columns(own: SingleAgentEpisode, rows: int) -> tuple[Data, Data]:
    obs, infos = _newest("obs", own.observations, rows + 1), objects(own.infos.data[-rows - 1 :])
    rewards = _newest("rewards", own.rewards, rows)
    if type(rewards) is not np.ndarray or rewards.size != rows or rewards.dtype.kind not in "biuf":
        raise ValueError("column 'rewards' must have one number a step")
    data = {
        "obs": select(obs, slice(-1)),
        "actions": _newest("actions", own.actions, rows),
        "rewards": rewards.astype(np.float64).ravel(),
        "infos": infos[:-1],
    }
    for name, values in own.extra_model_outputs.items():
        data[OUTPUT + name] = _newest(name, values, rows)
    return data, {"obs": select(obs, slice(-1, None)), "infos": infos[-1:]}


def _newest(name: str, buffer: Any, count: int) -> Any:
    """The last `count` values of a lookback buffer, whether it holds a list or arrays."""
    held = buffer.data
    try:
        if isinstance(held, list):
            values = _stacked(held[-count:])
        else:
            values = select(as_values(held), slice(-count, None))
    except (LookupError, TypeError):
        raise ValueError(f"column {name!r} changes its structure within an episode") from None
    for leaf in leaves(values):
        if len(leaf) != count:
            raise ValueError(f"column {name!r} has {len(leaf)} values, expected {count}")
    return values


def _stacked(items: list[Any]) -> Any:
    if items and isinstance(first := items[0], dict | tuple):
        if any(len(item) != len(first) for item in items):
            raise LookupError
        if isinstance(first, dict):
            return {key: _stacked([item[key] for item in items]) for key in first}
        return tuple(_stacked(list(member)) for member in zip(*items, strict=True))
    return as_values(items)


def _env_steps(episode: MultiAgentEpisode, agent: Hashable, rows: int) -> Array:
    """The env steps in which an agent that skips some got each next observation.

    RLlib's record has one entry an env step. Only its end can be trusted to line up, because an
    agent that joins in a later chunk gets entries for the whole episode.
    """
    record = episode.env_t_to_agent_t.get(agent)
    seen = [entry != episode.SKIP_ENV_TS_TAG for entry in record.data] if record else []
    if any(seen) and _ended_unobserved(episode.agent_episodes[agent]):
        # Such an ending is entered twice: as a skip, and then as a step.
        last = len(seen) - 1 - seen[::-1].index(True)
        if last and not seen[last - 1]:
            del seen[last - 1]
    steps = np.flatnonzero(seen)[-rows:] + len(episode) - len(seen)
    if len(steps) < rows:
        steps = np.arange(len(episode) - rows, len(episode))
    return np.maximum(steps, 0)


def _ended_unobserved(own: SingleAgentEpisode) -> bool:
    """Whether RLlib repeated the last observation, for want of one from the env."""
    if not own.is_terminated:
        return False
    return all(np.array_equal(*pair) for pair in leaves(_newest("obs", own.observations, 2)))
