"""The public methods that `StepReplay` and the episode buffers share."""

import functools
from typing import Any, TypeVar

from .core import (
    Data,
    Query,
    options,
    refusals,
)
from .datasets.exporting import Exporting
from .datasets.request import Request
from .tensors import checked_device, to_device
from .trajectory_backend import TrajectoryBackend

B = TypeVar("B", bound=TrajectoryBackend[Any])


class TrajectoryBuffer(Exporting[B]):
    """A buffer of episodes. In a joint sample, slot n is always the same agent."""

    def add_dataset(self, source: Any, *, columns: Any = None, allow_pickle: bool = False) -> None:
        """Store the steps of an offline data set: all of them, or if anything fails, none.

        Args:
            source: A dict of flat arrays, a data frame, an iterable with a dict for each episode,
                or a Minari data set. Or the path of that, of an HDF5, `.npz` or Parquet file, or of
                RLlib's recordings.
            columns: The source's names for our columns, as in ``{"rewards": "next.reward"}``. A
                list stacks columns, a dict makes a Dict, and None says that there is no such one.
            allow_pickle: Read pickles too, which can run code.
        """
        self._backend.add_dataset(Request.of(source, columns, allow_pickle))

    @refusals.within_memory("batch_size")
    def sample_joint(
        self,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.99,
        *,
        agents: Any = None,
        beta: Any = None,
        device: Any = None,
    ) -> Data:
        """Draw env steps, with every agent's n-step transition from there.

        Args:
            agents: The agents in the order of their slots. Agents whose spaces differ are given
                as a dict of lists, and each per-agent column is then a dict with the same keys.
            beta: Replaces the buffer's own exponent of the importance weights.
            device: Gives torch tensors on this device, with rewards and weights as float32.

        Returns:
            `obs`, `actions`, `rewards`, `new_obs`, `terminateds`, `truncateds`, `n_step` and
            `alive`, shaped (B, N, ...), with zeros where an agent is not alive. Any `state` and
            `new_state`, shaped (B, ...). `weights` and `batch_indexes`, and the list of `agents`.
        """
        return self._sample_joint(batch_size, transition_query(n_step, gamma), agents, beta, device)

    @refusals.within_memory("batch_size, length or burn_in")
    def sample_sequences(
        self,
        batch_size: int,
        length: int | None = None,
        burn_in: int = 0,
        *,
        agents: Any = None,
        beta: Any = None,
        device: Any = None,
    ) -> Data:
        """Draw windows of T = `burn_in` + `length` env steps, or whole finished episodes.

        A window lies within one episode, and is padded with zeros at its end. The keywords are
        those of `sample_joint`.

        Returns:
            `obs`, shaped (B, T + 1, N, ...), and any `state`, shaped (B, T + 1, ...). `actions`,
            `rewards`, `terminateds`, `truncateds` and `alive`, shaped (B, T, N, ...). `loss_mask`,
            shaped (B, T), which marks the real steps past the burn-in. `weights` and
            `batch_indexes`, shaped (B,), and the list of `agents`.
        """
        length = options.optional_integer("length", length, 1, options.MOST_STEPS)
        burn_in = options.integer("burn_in", burn_in, 0, options.MOST_STEPS)
        if length is None and burn_in:
            raise ValueError("burn_in needs a length: a whole episode has no steps before it")
        query = Query(window="episode")
        if length is not None:
            query = Query(
                window="sequence", length=burn_in + length, burn_in=burn_in, placement="even"
            )
        return self._sample_joint(batch_size, query, agents, beta, device)

    def _sample_joint(self, size: Any, query: Query, agents: Any, beta: Any, device: Any) -> Data:
        count, device = options.count("batch_size", size, 0), checked_device(device)
        return to_device(self._backend.sample_joint(count, query, agents, beta), device)


def transition_query(n_step: Any, gamma: Any) -> Query:
    is_usual = type(n_step) is int and type(gamma) is float
    return (_remembered_query if is_usual else _checked_query)(n_step, gamma)


def _checked_query(n_step: Any, gamma: Any) -> Query:
    n_step = options.integer("n_step", n_step, 1, options.MOST_HORIZON)
    return Query(n_step=(n_step, n_step), gamma=options.number("gamma", gamma))


_remembered_query = functools.lru_cache(64)(_checked_query)
