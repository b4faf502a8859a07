"""Turns a runner's episode chunks into n-step transitions."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.spaces.space_utils import batch as stacked

from ..core.common.nests import Array, Data, concatenate, map_leaves, select


class _Steps(NamedTuple):
    """Consecutive steps of one agent. There is one observation more than there are steps."""

    module_id: Hashable
    obs: Any
    actions: Array
    rewards: Array

    def followed_by(self, later: "_Steps") -> "_Steps":
        return _Steps(
            later.module_id,
            map_leaves(lambda a, b: np.concatenate([a[:-1], b]), self.obs, later.obs),
            np.concatenate([self.actions, later.actions]),
            np.concatenate([self.rewards, later.rewards]),
        )

    def without_first(self, count: int) -> "_Steps":
        obs = select(self.obs, slice(count, None))
        return _Steps(self.module_id, obs, self.actions[count:], self.rewards[count:])


class Transitions:
    """Every step becomes one transition, which spans `n_step` steps unless its episode ends.

    Those that reach a chunk's last observation wait for the episode's next chunk, which may have
    no step and only say that the agent has ended.
    """

    def __init__(self, n_step: int, gamma: float, clip_rewards: bool | float | None = None) -> None:
        self._discounts = gamma ** np.arange(n_step)
        self._clip = clip_rewards
        self._waiting: dict[tuple[str, Hashable], _Steps] = {}

    def of(self, chunks: Sequence[Any]) -> dict[Hashable, Data]:
        """By module, the transitions that one `sample` call's chunks complete."""
        pieces: dict[Hashable, list[tuple[Data, int]]] = {}

        def emit(steps: _Steps, count: int, terminated: bool) -> None:
            if count > 0:
                rows = self._rows(steps, count, terminated)
                pieces.setdefault(steps.module_id, []).append((rows, count))

        for chunk in chunks:
            for agent_id, module_id, part in _agents(chunk):
                steps = earlier = self._waiting.pop((chunk.id_, agent_id), None)
                if len(part):
                    steps = self._read(module_id, part)
                    steps = steps if earlier is None else earlier.followed_by(steps)
                if steps is None:
                    continue
                ended = part.is_done or chunk.is_done
                count = max(0, len(steps.rewards) - (0 if ended else len(self._discounts)))
                emit(steps, count, part.is_terminated or (chunk.is_terminated and not part.is_done))
                if count < len(steps.rewards):
                    self._waiting[chunk.id_, agent_id] = steps.without_first(count)
        # An episode may end without another step of an agent's, or be given up.
        ongoing = {chunk.id_ for chunk in chunks if not chunk.is_done}
        terminated = {chunk.id_ for chunk in chunks if chunk.is_terminated}
        for key in [key for key in self._waiting if key[0] not in ongoing]:
            steps = self._waiting.pop(key)
            emit(steps, len(steps.rewards), key[0] in terminated)
        return {module_id: concatenate(found) for module_id, found in pieces.items()}

    def _read(self, module_id: Hashable, part: Any) -> _Steps:
        obs = part.get_observations()
        rewards = np.asarray(part.get_rewards(), np.float64)
        if self._clip is True:
            rewards = np.sign(rewards)
        elif self._clip:
            rewards = rewards.clip(-self._clip, self._clip)
        obs = obs if part.is_numpy else stacked(obs)
        return _Steps(module_id, obs, np.asarray(part.get_actions()), rewards)

    def _rows(self, steps: _Steps, count: int, terminated: bool) -> Data:
        length, span = len(steps.rewards), len(self._discounts)
        starts = np.arange(count)
        ends = np.minimum(starts + span, length)
        returns = np.correlate(np.append(steps.rewards, np.zeros(span - 1)), self._discounts)
        return {
            "obs": select(steps.obs, slice(count)),
            "new_obs": select(steps.obs, ends),
            "actions": steps.actions[:count],
            "rewards": returns[:count].astype(np.float32),
            "terminateds": (ends == length) & bool(terminated),
            "n_step": (ends - starts).astype(np.int32),
        }


def _agents(chunk: Any) -> Iterator[tuple[Hashable, Hashable, Any]]:
    """(agent id, module id, single-agent chunk) of each agent."""
    if hasattr(chunk, "agent_episodes"):
        for agent_id, part in chunk.agent_episodes.items():
            yield agent_id, chunk.module_for(agent_id), part
    else:
        yield None, DEFAULT_MODULE_ID, chunk
