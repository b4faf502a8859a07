"""Turns a runner's episode chunks into the n-step transitions that DQN's learner takes."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..compat.columns import SCHEMA
from ..core import Data, chunks


class ApexTransitions:
    """Every step becomes one transition, which spans `n_step` steps unless its episode ends.

    Args:
        horizon_of: Gives a module's `n_step` and `gamma`.
    """

    def __init__(self, horizon_of: Callable[[Hashable], tuple[int, float]]) -> None:
        self._stream = chunks.TransitionStream(SCHEMA, horizon_of)

    def of(self, stored: Sequence[chunks.EpisodeChunk]) -> dict[Hashable, Data]:
        """The transitions that one rollout fragment's chunks complete, by module."""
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
