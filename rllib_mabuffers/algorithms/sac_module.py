"""RLlib's SAC module, for observations with goals. Checkpoints name these classes by this path."""

from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.columns import Columns

from .observations import NetworkInput, has_goals

Batch = dict[str, Any]


class GoalCatalog(SACCatalog):
    """Builds the networks for a Dict observation's members, joined into one vector."""

    def __init__(self, observation_space: Any, action_space: Any, model_config_dict: Any) -> None:
        self.network_input = NetworkInput(observation_space, None)
        super().__init__(self.network_input.space, action_space, model_config_dict)


class SACModule(DefaultSACTorchRLModule):
    """Flattens observations with goals itself, so that the buffer keeps their members apart.

    With other observations, or with a catalog of the user's, it is RLlib's module.
    """

    def __init__(self, *args: Any, catalog_class: Any = None, **kwargs: Any) -> None:
        if catalog_class in (None, SACCatalog) and has_goals(kwargs.get("observation_space")):
            catalog_class = GoalCatalog
        super().__init__(*args, catalog_class=catalog_class, **kwargs)

    def _forward_inference(self, batch: Batch) -> Any:
        return super()._forward_inference(self._flat(batch))

    def _forward_train(self, batch: Batch) -> Any:
        return super()._forward_train(self._flat(batch))

    def _flat(self, batch: Batch) -> Batch:
        if not (isinstance(self.catalog, GoalCatalog) and isinstance(batch[Columns.OBS], Mapping)):
            return batch
        names = batch.keys() & {Columns.OBS, Columns.NEXT_OBS}
        return {**batch, **{name: self.catalog.network_input(batch[name]) for name in names}}
