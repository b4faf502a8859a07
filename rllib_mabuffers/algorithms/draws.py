"""How replay is drawn for each module, which follows from its networks and its settings."""

from collections.abc import Hashable
from typing import Any, NamedTuple


class Draw(NamedTuple):
    """Transitions, or with a `length`, sequences. Their returns are the learner's to sum."""

    n_step: int | tuple[int, int]
    gamma: float
    length: int = 0
    burn_in: int = 0


def draws_of(learner: Any) -> dict[Hashable, Draw]:
    """Each module's `Draw`. Those that one sample can serve are equal."""

    def draw(module_id: Hashable, module: Any) -> Draw:
        config = learner.config.get_config_for_module(module_id)
        if not module.is_stateful():
            gamma = learner.config.gamma if config.n_step == 1 else config.gamma
            return Draw(config.n_step, gamma)
        length, burn_in = module.model_config.get("max_seq_len", 0), config.get("burn_in_len", 0)
        if length <= burn_in:
            raise ValueError(
                f"the recurrent module {module_id!r} needs a max_seq_len in its model_config that "
                f"is above burn_in_len={burn_in}, but has {length or 'none'}"
            )
        return Draw(1, learner.config.gamma, length, burn_in)

    return {module_id: draw(module_id, module) for module_id, module in learner.module.items()}
