"""The settings that our DQN's loss has besides RLlib's."""

from typing import Any, Self

from ray.rllib.utils.from_config import NotProvided

from ..core import options
from .run_config import RunConfig


class LossSettings(RunConfig):
    """For the configs whose learner has DQN's loss. It comes before RLlib's among the bases."""

    value_rescaling = False
    """The value in a config that 0.1 or 0.2 pickled."""

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class)
        self.value_rescaling = False

    def training(self, *, value_rescaling: Any = NotProvided, **kwargs: Any) -> Self:
        """As RLlib's. With `value_rescaling`, Q-values are about the square root of returns."""
        if value_rescaling is not NotProvided:
            self.value_rescaling = value_rescaling
        super().training(**kwargs)
        return self

    def _ignored_settings(self) -> dict[str, str]:
        ignored = super()._ignored_settings()
        return ignored if self.enable_rl_module_and_learner else ignored | {"value_rescaling": ""}

    def check_values(self) -> None:
        super().check_values()
        if (
            self.rescales_values
            and options.integer("num_atoms", self.model_config["num_atoms"]) > 1
        ):
            raise ValueError(
                "with value_rescaling, num_atoms must be 1: the mean of rescaled atoms would "
                "rank actions otherwise than their expected returns do"
            )

    @property
    def rescales_values(self) -> bool:
        return options.flag("value_rescaling", self.value_rescaling)
