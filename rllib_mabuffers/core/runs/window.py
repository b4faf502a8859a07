"""The shape of what is read around a drawn row."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..hindsight import Hindsight


class Window(NamedTuple):
    """A transition, or with a `length`, a sequence. It never reaches beyond its run."""

    n_step: tuple[int, int] = (1, 1)
    """The lowest and highest number of steps that a transition spans."""
    gamma: float = 1.0
    length: int = 0
    """The most steps in a sequence, burn-in included."""
    burn_in: int = 0
    """The warm-up steps at a sequence's start. A sequence with no further step is not used."""
    lookback: int = 0
    """How many earlier rows are read as well."""
    synchronized: bool = False
    """Draw env steps, not rows, so that all groups' windows start in the same env steps."""
    reads: Callable[[str], bool] = lambda _: True
    """Says which of the columns other than observation, action and reward are wanted."""
    starts_at_draw: bool = False
    """In a joint sequence, the drawn step is the first with a loss, and not any of them."""
    tiled: bool = False
    """Place sequences as `tiles.py` does: every step gets a loss, and a run's start no burn-in."""
    hindsight: "Hindsight | None" = None
    """Relabels transitions."""
    stack: int = 1
    """How many consecutive observations are joined into each one that is read."""
