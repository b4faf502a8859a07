"""What RLlib's columns mean."""

from typing import Any

import numpy as np

from ..core import Array, Schema, prioritization

SCHEMA = Schema(
    observation="obs",
    next_observation="new_obs",
    action="actions",
    reward="rewards",
    step="t",
    infos="infos",
    required=frozenset({"obs", "new_obs", "actions", "rewards", "terminateds"}),
    ones=("weights", "n_step"),  # A zero would silence the row in the loss.
)

BURN_IN, STARTS_EPISODE = "is_burn_in", "starts_episode"
"""Flags for each step of the sequences that our algorithms draw for their learners."""


def weights_as_priorities(weights: Any) -> Array | None:
    """A `weights` column as priorities, unless it is RLlib's placeholder of all ones."""
    return (
        prioritization.check_priorities(weights, "column 'weights'")
        if np.count_nonzero(weights != 1)
        else None
    )
