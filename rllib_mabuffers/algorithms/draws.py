"""How replay is drawn for each module, which follows from its networks and its settings."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ray.rllib.core.columns import Columns

from ..core import Query, backend_of

SET_BY_THE_LEARNER = {
    "batch_size_B": "Use train_batch_size_per_learner.",
    "batch_length_T": "Use max_seq_len in the model_config of a recurrent module.",
}
"""The options of an episode buffer that a `LearnerSampler` overrides, and what to use instead."""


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


class LearnerSampler(NamedTuple):
    """Draws one update's rows for the modules in `draws`, from an episode buffer or its shards."""

    buffer: Any
    draws: Mapping[Hashable, Draw]
    config: Any
    beta: Any
    stack: int = 1
    is_trimmed: bool = False

    def episodes(self) -> list[Any]:
        return [episode for own in self._samples(self.buffer.sample) for episode in own]

    def columns(self) -> dict[Hashable, Any]:
        """Each module's `SampleBatch`."""
        samples = self._samples(self.buffer.sample_batch)
        batches = {module: rows for own in samples for module, rows in own.policy_batches.items()}
        for rows in batches.values():
            rows.pop(Columns.STATE_OUT, None)
        return batches

    def _samples(self, sample: Callable[..., Any]) -> list[Any]:
        """What `sample` gives for each set of modules that are drawn alike."""
        alike: dict[Draw, list[Hashable]] = {}
        for module, draw in self.draws.items():
            alike.setdefault(draw, []).append(module)
        backend, samples = backend_of(self.buffer), []
        query = Query(placement="even", stack=self.stack, is_trimmed=self.is_trimmed)
        for draw, group in alike.items():
            with backend.for_learner(query._replace(groups=group)):
                samples.append(sample(**self._arguments(draw)))
        return samples

    def _arguments(self, draw: Draw) -> dict[str, Any]:
        """The keywords that RLlib passes, which a subclass's `sample` may have spelled out."""
        one_sequence_each = draw.length * max(1, self.config.num_learners or 1)
        return {
            "num_items": max(self.config.total_train_batch_size, one_sequence_each),
            "n_step": draw.n_step,
            "batch_length_T": draw.length,
            "lookback": int(draw.length > 0),
            "min_batch_length_T": draw.burn_in,
            "gamma": draw.gamma,
            "beta": self.beta,
            "sample_episodes": True,
        }
