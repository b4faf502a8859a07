"""The public methods that `StepReplay` and the episode buffers share."""

from typing import Any, TypeVar

from ..core import Data, Window, options, refusals
from ..datasets.exporting import Exporting
from ..tensors import checked_device, to_device
from .backend import TrajectoryBackend

B = TypeVar("B", bound=TrajectoryBackend)


def checked_return(n_step: Any, gamma: Any) -> tuple[int, float]:
    return options.integer("n_step", n_step, 1, options.MOST_HORIZON), options.number(
        "gamma", gamma
    )


def sequence_window(length: Any, burn_in: Any) -> Window:
    """A window of `burn_in` and then `length` steps. Without a length, one for whole episodes."""
    length = options.optional_integer("length", length, 1, options.MOST_STEPS)
    burn_in = options.integer("burn_in", burn_in, 0, options.MOST_STEPS)
    if length is None and burn_in:
        raise ValueError("burn_in needs a length: a whole episode has no steps before it")
    return Window(length=burn_in + (length or 0), burn_in=burn_in)


class TrajectoryBuffer(Exporting[B]):
    """A buffer of episodes. In a joint sample, slot n is always the same agent."""

    def add_dataset(self, source: Any, *, allow_pickle: bool = False) -> None:
        """Store the steps of an offline data set. If it is refused, nothing is stored.

        Args:
            source: A dict of flat arrays. Or the path of a Minari data set, a D4RL-style HDF5
                file, a Parquet file as `export` writes it, or RLlib's recorded episodes.
            allow_pickle: Read pickles too, which can run code.
        """
        self._backend.add_dataset(source, options.flag("allow_pickle", allow_pickle))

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
        n_step, gamma = checked_return(n_step, gamma)
        window = Window((n_step, n_step), gamma)
        return self._sample_joint(batch_size, window, False, agents, beta, device)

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
        window = sequence_window(length, burn_in)
        return self._sample_joint(batch_size, window, True, agents, beta, device)

    def _sample_joint(
        self, batch_size: Any, window: Window, sequences: bool, agents: Any, beta: Any, device: Any
    ) -> Data:
        count, device = options.count("batch_size", batch_size, 0), checked_device(device)
        with self._backend.guard.lock:
            columns = self._backend.joint_columns(count, window, sequences, agents, beta)
        return to_device(columns, device)
