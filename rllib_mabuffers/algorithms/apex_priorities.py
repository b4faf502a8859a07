"""The first priorities, which a runner works out for its new steps.

A runner has no target network, so the online network gives the bootstrap value.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from ray.rllib.algorithms.dqn.dqn_learner import QF_PREDS
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..compat.chunks import STATE_OUT, column
from ..compat.columns import BURN_IN
from ..compat.tensors import as_tensors
from ..core import Array, Data, Receipt, chunks, nests
from .actions import first_action
from .returns import Batch, n_step_returns, of_actions


class Critic(NamedTuple):
    """A runner's module, and the settings of its loss."""

    module: Any
    n_step: int
    gamma: float
    rescales_values: bool
    device: torch.device

    def of_transitions(self, rows: Data) -> Array:
        """Each transition's absolute TD error."""
        both = tree.map_structure(lambda *own: np.concatenate(own), rows["obs"], rows["new_obs"])
        names = "actions", "rewards", "terminateds", "n_step"
        now, later = self._values({Columns.OBS: self._tensors(both)}).chunk(2)
        return self._errors(now, later, self._tensors({name: rows[name] for name in names}))

    def of_runs(self, runs: Sequence[chunks.AgentSteps], states: Sequence[Any]) -> list[Array]:
        """The priorities of each run's steps, given its state before them, or None if it has none.

        A recurrent module's run counts as one sequence, whose steps share their combined error.
        """
        seen = self._padded([run.with_end("obs") for run in runs])
        batch = self._padded([{n: run.data[n] for n in ("actions", "rewards")} for run in runs])
        lengths = np.array([[run.rows] for run in runs])
        steps = np.arange(lengths.max())
        real, ended = steps < lengths, np.array([[run.terminated] for run in runs])
        flags = {"terminateds": ended & (steps == lengths - 1), "loss_mask": real}
        batch |= self._tensors(flags | {BURN_IN: np.zeros_like(real)})
        if is_recurrent := self.module.is_stateful():
            initial = convert_to_numpy(self.module.get_initial_state())
            given = column(Columns.STATE_IN, [initial if own is None else own for own in states])
            q = self._values({Columns.OBS: seen, Columns.STATE_IN: self._tensors(given)})
        else:
            flat = tree.map_structure(lambda own: own.flatten(end_dim=1), seen)
            q = self._values({Columns.OBS: flat}).reshape(len(runs), len(steps) + 1, -1)
        errors = self._errors(q[:, :-1], q[:, 1:], batch)
        ids = np.where(real, np.arange(real.size).reshape(real.shape), -1)
        priorities = (
            Receipt(ids[:, 0].copy(), ids).update(errors)[1] if is_recurrent else errors[real]
        )
        return np.split(priorities, lengths.cumsum()[:-1])

    def _values(self, inputs: Batch) -> Tensor:
        with torch.no_grad():
            values: Tensor = self.module.compute_q_values(inputs)[QF_PREDS]
        return values

    def _errors(self, now: Tensor, later: Tensor, batch: Batch) -> Array:
        returns = n_step_returns(batch, self.gamma, self.n_step)
        # Padding is zeros, which need not be an action.
        actions = batch["actions"] - first_action(self.module.action_space)
        taken = of_actions(now, actions.clamp(0, now.shape[-1] - 1))
        errors = returns.targets(later.amax(-1), self.rescales_values) - taken
        return errors.nan_to_num(0.0, 0.0, 0.0).abs().numpy(force=True).astype(np.float64)

    def _tensors(self, values: Any) -> Any:
        return as_tensors(values, self.device)

    def _padded(self, sequences: list[Any]) -> Any:
        tensors = map(self._tensors, sequences)
        return tree.map_structure(lambda *own: pad_sequence(list(own), batch_first=True), *tensors)


class RunPriorities:
    """Gives chunks their priorities, and keeps the recurrent states from one chunk to the next."""

    def __init__(self) -> None:
        self._states: dict[Hashable, dict[Hashable, Any]] = {}
        """By unfinished episode and agent, the state after its latest step."""

    def add_to(self, found: Sequence[chunks.EpisodeChunk], critics: dict[Hashable, Critic]) -> None:
        """`found` are all chunks of one rollout fragment."""
        states = {chunk.episode: self._states.get(chunk.episode, {}) for chunk in found}
        by_module: dict[Hashable, list[tuple[chunks.AgentSteps, Any]]] = {}
        for chunk in found:
            latest = states[chunk.episode]
            for run in (run for run in chunk.agents if run.rows):
                by_module.setdefault(run.group, []).append((run, latest.pop(run.agent, None)))
                if STATE_OUT in run.data and not run.ending:
                    latest[run.agent] = nests.select(run.data[STATE_OUT], -1)
        self._states = {chunk.episode: states[chunk.episode] for chunk in found if not chunk.done}
        for module_id, pairs in by_module.items():
            runs, before = zip(*pairs, strict=True)
            for run, priorities in zip(runs, critics[module_id].of_runs(runs, before), strict=True):
                run.data[chunks.PRIORITY] = priorities
