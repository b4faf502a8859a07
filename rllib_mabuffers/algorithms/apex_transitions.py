"""Turns a runner's episode chunks into the n-step transitions that DQN's learner takes."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..compat.chunks import read_chunks
from ..compat.columns import SCHEMA
from ..compat.modules import StoredModules
from ..core import Array, Data, chunks


class ApexTransitions:
    """Every step becomes one transition, which spans `n_step` steps unless its episode ends."""

    def __init__(
        self,
        n_step: int,
        gamma: float,
        clip_rewards: bool | float | None = None,
        stored: StoredModules | None = None,
    ) -> None:
        self.horizons: dict[Hashable, tuple[int, float]] = {}
        """`n_step` and `gamma` by module, where they may differ from those given here."""
        self._default = n_step, gamma
        self.forget()
        self._clip, self._stored = clip_rewards, stored or StoredModules()

    def horizon_of(self, module_id: Hashable) -> tuple[int, float]:
        return self.horizons.get(module_id, self._default)

    def forget(self) -> None:
        """Drop the steps that are waiting for their episodes to go on."""
        self._stream = chunks.TransitionStream(SCHEMA, self.horizon_of)

    def of(self, episodes: Sequence[Any]) -> dict[Hashable, Data]:
        """The transitions that one `sample` call's chunks complete, by the module storing them."""
        stored = self._stored.rehomed(read_chunks(episodes, self._stored))
        for data in (steps.data for chunk in stored for steps in chunk.agents if steps.rows):
            data["rewards"] = self._clipped(data["rewards"])
        pieces: dict[Hashable, list[tuple[Data, int]]] = {}
        for found in self._stream.advance(stored):
            rows = {
                "obs": found.observations,
                "new_obs": found.next_observations,
                "actions": found.actions,
                "rewards": found.returns.astype(np.float32),
                "terminateds": found.terminated,
                "n_step": found.horizons.astype(np.int32),
            }
            pieces.setdefault(found.group, []).append((rows, len(found.returns)))
        return {module_id: SCHEMA.merge(own) for module_id, own in pieces.items()}

    def _clipped(self, rewards: Array) -> Array:
        if self._clip is True:
            return np.asarray(np.sign(rewards))
        return rewards.clip(-self._clip, self._clip) if self._clip else rewards
