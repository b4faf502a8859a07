"""Which env step each of an agent's rows belongs to, read from RLlib's record of the episode.

`env_t_to_agent_t[agent]` has an entry for each observation of the env: the agent's own step if
it was observed, and otherwise a skip tag. The record has two quirks:

- It starts with the chunk's lookback. But that of an agent which joined during the chunk starts
  with the whole episode so far.
- An agent that terminates without a final observation gets two entries for that env step, a skip
  and then a step. That looks like sitting a step out, so only the record's length tells them apart.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from ..core import Array


def env_steps(episode: MultiAgentEpisode, agent: Hashable, rows: int) -> Array:
    """The chunk's env steps, from 0, in which the agent got each of its next observations."""
    record, length = episode.env_t_to_agent_t.get(agent), len(episode)
    entries = [] if record is None else record.data
    seen = [index for index, entry in enumerate(entries) if entry != episode.SKIP_ENV_TS_TAG]
    if len(seen) <= rows:  # A hand-built episode: only the order of the rows is known.
        return np.maximum(np.arange(length - rows, length), 0)
    own = episode.agent_episodes[agent]
    may_be_doubled = own.is_terminated and seen[-1] - seen[-2] > 1

    def surplus(before_chunk: int) -> int | None:
        """The duplicate entries, 0 or 1, if `before_chunk` entries precede the chunk's own.

        None if the record's length does not fit that assumption.
        """
        extra = len(entries) - 1 - before_chunk - length
        return extra if 0 <= extra <= may_be_doubled else None

    before = record.lookback
    if seen[0] > episode.env_t_started and surplus(episode.env_t_started) is not None:
        could_be_older = seen[0] <= before and surplus(before) is not None
        if _joined_during_chunk(episode, own, could_be_older, seen[1] - seen[0]):
            before = episode.env_t_started
    steps = [index - before - 1 for index in seen[-rows:]]
    steps[-1] -= surplus(before) or 0
    if steps[0] < 0 or steps[-1] >= length:  # Joining chunks can pad the front; the end is right.
        steps = [max(0, index + length - len(entries)) for index in seen[-rows:]]
    return np.array(steps)


def _joined_during_chunk(episode: Any, own: Any, could_be_older: bool, first_gap: int) -> bool:
    """Whether an agent whose record looks like a newcomer's really joined during the chunk.

    If `could_be_older`, the record also fits an agent that joined just before the previous chunk
    was cut. RLlib's `_start_time`s then decide: an agent's is set when it joins or completes a
    step, and the chunk's after its first step. They cannot decide for an agent that stepped at
    once, which is assumed to have joined before the chunk.
    """
    if own._start_time is None:  # It was given to the constructor, and has not stepped since.
        return False
    if not could_be_older:
        return True
    return first_gap > 1 and own._start_time <= (episode._start_time or 0.0)
