"""How RLlib's learners take samples and give errors back."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np
import ray
from ray.rllib.connectors import learner as connectors
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.metrics import LAST_TARGET_UPDATE_TS, NUM_TARGET_UPDATES, TD_ERROR_KEY, stats
from ray.rllib.utils.minibatch_utils import ShardEpisodesIterator
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ..core import Array, Receipt
from .frame_stacking import StackedByReplay
from .sample_batches import entries_of
from .versions import RAY

T = TypeVar("T")

_HAS_SERIES = hasattr(stats, "ItemSeriesStats")
_DEFAULT_PIECES = {
    connectors.AddColumnsFromEpisodesToTrainBatch,
    connectors.AddNextObservationsFromEpisodesToTrainBatch,
    connectors.AddObservationsFromEpisodesToBatch,
    connectors.AddStatesFromEpisodesToBatch,
    connectors.AddTimeDimToBatchAndZeroPad,
    connectors.BatchIndividualItems,
    connectors.NumpyToTensor,
}


def take_td_errors(learner_results: Iterable[dict[Any, Any]]) -> dict[Hashable, Array]:
    """Remove the TD errors from each learner's results, and join them module by module.

    A module that was once trained keeps its entry, which is empty if it was not in this batch.
    """
    parts: dict[Hashable, list[Array]] = {}
    for result in learner_results:
        for module_id, metrics in result.items():
            if isinstance(metrics, dict) and TD_ERROR_KEY in metrics:
                logged = metrics.pop(TD_ERROR_KEY)
                # In Ray 2.49, an empty entry peeks as NaN.
                series = convert_to_numpy(logged.peek(compile=False)) if len(logged) else []
                parts.setdefault(module_id, []).extend(map(np.atleast_1d, series))
    return {module_id: np.concatenate(arrays) for module_id, arrays in parts.items() if arrays}


def log_td_errors(learner: Any, key: Hashable, errors: Any) -> None:
    """Put a learner's TD errors where `take_td_errors` finds them under `key`."""
    whole = {"reduce": "item_series"} if _HAS_SERIES else {"reduce": None, "clear_on_reduce": True}
    learner.metrics.log_value((key, TD_ERROR_KEY), errors, **whole)


def log_target_update(learner: Any, module_id: Hashable, now: int) -> None:
    """Count an update of a module's target networks, as RLlib's DQN learner does."""
    total, latest = ("lifetime_sum", {"reduce": "max"}) if _HAS_SERIES else ("sum", {"window": 1})
    learner.metrics.log_value((module_id, NUM_TARGET_UPDATES), 1, reduce=total)
    learner.metrics.log_value((module_id, LAST_TARGET_UPDATE_TS), now, **latest)


def trained_modules(learner: Any) -> list[Hashable]:
    """The modules whose rows `learner` may train on. It would throw the others' away."""
    return _may_train(learner.should_module_be_updated, learner.module.keys())


def module_spaces(learner: Any) -> dict[Hashable, tuple[Any, Any]]:
    """The observation and action space of each of a learner's modules."""
    return {key: (own.observation_space, own.action_space) for key, own in learner.module.items()}


def initial_states(learner: Any) -> dict[Hashable, Any]:
    """The initial state of each of a learner's recurrent modules, as arrays."""
    states = {key: own.unwrapped().get_initial_state() for key, own in learner.module.items()}
    return {key: convert_to_numpy(state) for key, state in states.items() if state}


def trained_policies(worker: Any) -> list[Hashable]:
    """The policies that `worker` may train, on the old API stack."""
    return _may_train(worker.is_policy_to_train or (lambda *_: True), worker.policy_map.keys())


def _may_train(trains: Callable[[Any, Any], bool], ids: Iterable[Hashable]) -> list[Hashable]:
    def may_train(module_id: Hashable) -> bool:
        try:
            return trains(module_id, _UndrawnBatch())
        except _NeedsTheBatch:
            return True

    return list(filter(may_train, ids))


class _NeedsTheBatch(Exception):
    pass


class _UndrawnBatch(MultiAgentBatch):
    """Finds out whether a `policies_to_train` function looks at the batch that it is given."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise _NeedsTheBatch


def ask_learner(group: Any, question: Callable[[Any], T]) -> T:
    """Call `question` on the group's first learner. All learners must give the same answer."""
    if group.is_local:
        return question(group._learner)
    (answer,) = group._get_results(group.foreach_learner(question, remote_actor_ids=[0]))
    return cast(T, answer)


def local_learner(group: Any) -> Any:
    """The group's learner if that is in this process, or else None."""
    return group._learner if group.is_local else None


def tell_learners(group: Any, order: Callable[[Any], None]) -> None:
    """Call `order` on all learners. Unlike RLlib's `foreach_learner`, this raises their errors."""
    if group.is_local:
        order(group._learner)
    else:
        group._get_results(group.foreach_learner(order))


def can_skip_connector(learner: Any) -> bool:
    """Whether the connector that `learner` has built is RLlib's default, which columns may skip."""
    pieces = {type(piece) for piece in learner._learner_connector.connectors}
    return pieces - {connectors.AgentToModuleMapping, StackedByReplay} == _DEFAULT_PIECES


def batch_arguments(group: Any, batch: MultiAgentBatch) -> dict[str, Any]:
    """The arguments that give `batch` to `group.update`. Empty if no module can be trained on it.

    It is divided here: RLlib may leave a part empty, and counts only one module's rows in each.
    """
    if group.is_local:
        return part_arguments(group, [batch]) if batch.policy_batches else {}
    by_module = batch.policy_batches
    shares = _shares({key: len(rows["rewards"]) for key, rows in by_module.items()}, len(group))
    parts = [{key: entries_of(by_module[key], own[key]) for key in own} for own in shares]
    rows = np.cumsum([0, *(sum(map(len, part.values())) for part in parts)])
    steps = np.diff(rows * batch.count // max(1, batch.agent_steps())).tolist()
    return part_arguments(group, list(map(MultiAgentBatch, parts, steps))) if parts else {}


def part_arguments(group: Any, parts: list[MultiAgentBatch]) -> dict[str, Any]:
    """The arguments of `group.update` that give each learner its own batch."""
    batches = list(map(_keeping_count, parts))
    return {"batch": batches[0]} if group.is_local else {"batches": batches}


def episode_arguments(group: Any, episodes: list[Any]) -> dict[str, Any]:
    """As `batch_arguments`, for episodes. RLlib would cut them, and mix up their errors' order."""
    if group.is_local or len(group) == 1:
        return {"episodes": episodes} if episodes else {}
    by_module: dict[Hashable, list[Any]] = {}
    for episode in episodes:
        by_module.setdefault(episode.module_id, []).append(episode)
    shares = _shares({key: len(own) for key, own in by_module.items()}, len(group))
    parts = [[each for key in own for each in by_module[key][own[key]]] for own in shares]
    return {"episodes_refs": list(map(ray.put, parts))} if parts else {}


def _shares(entries: dict[Hashable, int], learners: int) -> list[dict[Hashable, slice]]:
    """Which of each module's `entries` each learner gets. Empty if no module has enough.

    Learners wait for each other's gradients, so they hang unless all have entries of the same
    modules. A module with fewer entries than there are learners is therefore left out.
    """
    kept = {key: count for key, count in entries.items() if count >= learners}
    return [
        {key: slice(n * i // learners, n * (i + 1) // learners) for key, n in kept.items()}
        for i in range(learners if kept else 0)
    ]


def _keeping_count(batch: MultiAgentBatch) -> MultiAgentBatch:
    """`batch` in a form whose `count` the learner leaves as it is.

    When Ray 2.49's learner converts a batch to tensors, it sets the count to the largest module's
    rows, so the batch is converted here. A learner on a GPU converts tensors too, so there the
    count stays too low.
    """
    if RAY >= (2, 61) or len(batch.policy_batches) < 2:
        return batch
    return MultiAgentBatch(convert_to_torch_tensor(batch.policy_batches), batch.count)


def learners_of_caller() -> int:
    """The number of learners of the RLlib algorithm that is building a buffer now, or else 1.

    With several learners, errors come back in another order than the episodes went out, and RLlib
    tells the buffer neither that order nor the number. So the algorithm is looked up in the call
    stack, which is the only way without changing RLlib.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_create_local_replay_buffer_if_necessary":
            return max(1, int(frame.f_locals["self"].config.num_learners or 1))
        frame = frame.f_back
    return 1


@dataclass
class _EpisodeStub:
    """As much of an episode as RLlib needs in order to split episodes among learners."""

    module: Hashable
    index: int
    steps: range

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, part: Any) -> "_EpisodeStub":
        return replace(self, steps=self.steps[part])

    def slice(self, part: Any, **_: Any) -> "_EpisodeStub":
        return self[part]


def dealt_receipts(receipts: Mapping[Hashable, Receipt], learners: int) -> dict[Hashable, Receipt]:
    """Each module's receipt, in the order in which errors come back from several learners.

    RLlib deals a sample's episodes out in turn, and cuts some sequences into pieces. A learner
    takes the first steps of each piece for burn-in.
    """
    episodes = [
        _EpisodeStub(module, index, range(length))
        for module, receipt in receipts.items()
        for index, length in enumerate(receipt.lengths.tolist())
    ]
    shares = ShardEpisodesIterator(episodes, learners) if episodes else []
    pieces, dealt = [piece for share in shares for piece in share], {}
    for module, receipt in receipts.items():
        found = [(p.index, p.steps.start, len(p)) for p in pieces if p.module == module]
        index, starts, lengths = np.array(found, np.int64).reshape(-1, 3).T
        dealt[module] = receipt.take(index).cut(starts, lengths)
    return dealt
