"""Turns joint sequences into the batches that `QMIXLearner` takes.

A batch has B entries of T steps, for N agents. With recurrent modules an entry is a sequence.
Otherwise T is 1, and the sequence becomes one n-step transition.

Each module has a row for each entry and agent of its own, with the row's `entry` and `slot`. Under
`team` it also has what all share: `alive` and `next_alive` (B, T, N); `rewards`, `discounts` and
`loss_mask` (B, T); and `weights` (B,). The mixer has `state` and `new_state` (B, T, ...).
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch

from ..compat.sample_batches import make_batch
from ..core import Array, Data, nests
from .mixer import MIXER
from .team_spaces import TeamSpaces

_BY_AGENT = ("obs", "actions", "rewards", "terminateds", "truncateds", "alive", "acts_next")


class TeamBatches:
    """Makes batches for one team.

    Args:
        initial_states: Each module's initial state, if the modules are recurrent.
    """

    def __init__(
        self, spaces: TeamSpaces, initial_states: Mapping[Hashable, Any], has_mixer: bool
    ) -> None:
        self._spaces, self._initial_states, self._has_mixer = spaces, initial_states, has_mixer

    @property
    def is_recurrent(self) -> bool:
        return bool(self._initial_states)

    def make(self, sample: Data, gamma: float, entries: slice) -> MultiAgentBatch:
        """The batch of some `entries` of `sample_sequences`, whose teams are the modules."""
        agents = sample["agents"]
        slots = {module: list(map(self._spaces.agents.index, agents[module])) for module in agents}
        by_module = {
            module: {name: nests.select(sample[name][module], entries) for name in _BY_AGENT}
            for module in agents
        }
        mask = sample["loss_mask"][entries]
        team = self._team_columns(by_module, slots, mask, gamma)
        states = self._states(sample, entries, by_module, slots, team) if self._has_mixer else None
        # For each entry, the columns of the observations before and after its steps.
        before: Any = np.s_[:, :-1]
        after: Any = np.s_[:, 1:]
        if not self.is_recurrent:
            before, after = np.s_[:, :1], (np.arange(len(mask))[:, None], mask.sum(1)[:, None])
            team = _as_transitions(team, gamma)
        team["weights"] = sample["weights"][entries].astype(np.float32)
        batches, steps = {}, int(team["loss_mask"].sum())
        for module, columns in by_module.items():
            if self.is_recurrent:
                rows = _sequence_rows(columns, self._initial_states[module], mask)
            else:
                rows = _transition_rows(columns, after)
            entry, slot = np.divmod(np.arange(len(mask) * len(slots[module])), len(slots[module]))
            rows |= {"entry": entry, "slot": np.take(slots[module], slot), "team": team}
            batches[module] = make_batch(rows, steps * len(slots[module]))
        if states is not None:
            mixed = {"state": states[before], "new_state": states[after]}
            batches[MIXER] = make_batch(mixed, len(mask))
        return MultiAgentBatch(batches, steps)

    def _team_columns(
        self, by_module: Mapping[Hashable, Data], slots: Any, mask: Array, gamma: float
    ) -> Data:
        alive, next_alive = np.zeros((2, *mask.shape, len(self._spaces.agents)), bool)
        rewards = np.zeros(mask.shape, np.float32)
        for module, columns in by_module.items():
            alive[..., slots[module]] = columns["alive"]
            next_alive[..., slots[module]] = columns["acts_next"] | (
                columns["truncateds"] & ~columns["terminateds"]
            )
            rewards += columns["rewards"].sum(-1)
        return {
            "alive": alive,
            "next_alive": next_alive,
            "rewards": rewards,
            "discounts": np.full_like(rewards, gamma),
            "loss_mask": mask,
        }

    def _states(
        self, sample: Data, entries: slice,
        by_module: Mapping[Hashable, Data], slots: Any, team: Data,
    ) -> Array:  # fmt: skip
        """What the mixer sees, shaped (B, T + 1, size). An absent agent's observation is zeros."""
        spaces = self._spaces
        if spaces.flatten_state is not None:
            return spaces.flatten_state(nests.select(sample["state"], entries)).numpy()
        present = np.concatenate([team["alive"][:, :1], team["next_alive"]], 1)
        joined = np.zeros((*present.shape, spaces.mixer_inputs // len(spaces.agents)), np.float32)
        for module, columns in by_module.items():
            seen = spaces.flatten_obs[module](columns["obs"]).numpy()
            joined[:, :, slots[module], : seen.shape[-1]] = seen
        joined[~present] = 0
        return joined.reshape(*present.shape[:2], -1)


def _as_transitions(team: Data, gamma: float) -> Data:
    """The team's columns with each entry's steps summed into one."""
    steps, width = team["loss_mask"].sum(1), team["loss_mask"].shape[1]
    return {
        "alive": team["alive"][:, :1],
        "next_alive": team["next_alive"][np.arange(len(steps)), steps - 1, None],
        "rewards": (team["rewards"] @ gamma ** np.arange(width)).astype(np.float32)[:, None],
        "discounts": (gamma**steps).astype(np.float32)[:, None],
        "loss_mask": team["loss_mask"][:, :1],
    }


def _transition_rows(sample: Data, after: Any) -> Data:
    def rows_at(values: Any, columns: Any) -> Any:
        return nests.select(_by_agent(nests.select(values, columns)), np.s_[:, 0])

    return {
        "actions": _by_agent(sample["actions"][:, :1]),
        "obs": rows_at(sample["obs"], np.s_[:, :1]),
        "new_obs": rows_at(sample["obs"], after),
    }


def _sequence_rows(sample: Data, initial_state: Any, mask: Array) -> Data:
    """Both networks read all T + 1 observations, so `new_obs` is `obs`.

    An agent's network starts where the agent does. So the observations of one that joins late are
    moved to the front, and its `delay` says by how much.
    """
    acts = _by_agent(np.concatenate([sample["alive"][:, :1], sample["acts_next"]], 1))
    delays, (count, width) = acts.argmax(1), acts.shape
    observations = _by_agent(sample["obs"])
    if delays.any():
        columns = (np.arange(width) + delays[:, None]) % width
        observations = nests.select(observations, (np.arange(count)[:, None], columns))
    state = nests.map_leaves(lambda leaf: leaf[None].repeat(count, 0), initial_state)
    return {
        "actions": _by_agent(sample["actions"]),
        "obs": observations,
        "new_obs": observations,
        "state_in": state,
        "next_state_in": state,
        "delay": delays,
        "seq_lens": mask.sum(1).repeat(count // len(mask)),
    }


def _by_agent(values: Any) -> Any:
    """(B, T, n, ...) as (B * n, T, ...)."""

    def rows(leaf: Array) -> Array:
        entries, steps, agents, *rest = leaf.shape
        return leaf.swapaxes(1, 2).reshape(entries * agents, steps, *rest)

    return nests.map_leaves(rows, values)
