"""Gives the parts of a joint sample their public names."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..core import TERMINATED, TRUNCATED, Data, JointSample, TeamSample, nests
from .agents import Agents


def to_columns(sample: JointSample, agents: Agents, named: Callable[[Data], Data]) -> Data:
    """The dict that users get. `named` gives a team's columns their public form."""
    by_team = {team: named(own.data | _added(own)) for team, own in sample.by_team.items()}
    columns: Data
    if isinstance(agents, Mapping):
        names = dict.fromkeys(name for own in by_team.values() for name in own)
        columns = {n: {t: own[n] for t, own in by_team.items() if n in own} for n in names}
        columns["agents"] = {team: list(own) for team, own in agents.items()}
    elif agents is not None:
        columns = by_team[None] | {"agents": list(agents)}
    else:
        only = np.s_[:, 0] if sample.loss_mask is None else np.s_[:, :, 0]
        columns = nests.select(by_team[None], only)
        del columns["alive"]
    shared = {"state": sample.state, "new_state": sample.next_state, "loss_mask": sample.loss_mask}
    columns |= {name: values for name, values in shared.items() if values is not None}
    return columns | {"weights": sample.weights, "batch_indexes": sample.ids}


def _added(sample: TeamSample) -> dict[str, Any]:
    """The columns that sampling adds to a team's stored ones."""
    columns = {
        "terminateds": sample.endings & TERMINATED > 0,
        "truncateds": sample.endings & TRUNCATED > 0,
        "alive": sample.alive,
    }
    if sample.horizons is not None:
        columns |= {"new_obs": sample.next_observations, "n_step": sample.horizons}
    return columns
