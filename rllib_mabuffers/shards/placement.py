"""The options with which the actors are started."""

import warnings
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

# Ray's head node keeps a record of each call, and these actors get hundreds of calls a second.
_EVERY_ACTOR = {"num_cpus": 0, "enable_task_events": False}

_REPLACED = "A shard that dies is replaced, and its requests go to the others."
_IN_ORDER = "A shard serves its requests one at a time, in order."
_FIXED = {
    "max_restarts": (0, _REPLACED),
    "max_task_retries": (0, _REPLACED),
    "max_concurrency": (1, _IN_ORDER),
    "allow_out_of_order_execution": (False, _IN_ORDER),
    "max_pending_calls": (-1, "Every user waits for its replies, so requests do not pile up."),
    "get_if_exists": (False, "Each shard is a new actor, with a name of its own."),
    "lifetime": ("non_detached", "The shards last as long as the process that made them."),
}
"""The options that must stay at Ray's default: that default, and the reason."""


def this_node() -> Any:
    """The scheduling strategy that puts an actor beside this process."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


def supervisor_options() -> dict[str, Any]:
    """The supervisor stays beside this process, and Ray restarts it as often as it dies."""
    restarts = {"max_restarts": -1, "max_task_retries": -1}
    return _EVERY_ACTOR | restarts | {"scheduling_strategy": this_node()}


def shard_options(actor_options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `actor_options` over the defaults. Those that cannot apply bring a warning."""
    given = dict(actor_options)
    for name, (default, reason) in _FIXED.items():
        if given.pop(name, None) not in (None, default):
            warnings.warn(
                f"ShardedReplay ignores the actor option {name!r}. {reason}", stacklevel=2
            )
    if given.get("placement_group") is None:
        given.setdefault("scheduling_strategy", "SPREAD")
    strategy = given.get("scheduling_strategy")
    if strategy is not None and not isinstance(strategy, PlacementGroupSchedulingStrategy):
        # Ray ignores the strategy of an actor that reserves nothing at all, hence the one byte.
        # In a placement group it would refuse that byte, unless the bundles list memory.
        given.setdefault("memory", 1)
    return _EVERY_ACTOR | given


def group_is_removed(options: Mapping[str, Any]) -> bool:
    """Whether `options` name a placement group that no longer exists."""
    strategy = options.get("scheduling_strategy")
    group = getattr(strategy, "placement_group", options.get("placement_group"))
    if not isinstance(group, PlacementGroup):
        return False
    return (placement_group_table(group) or {}).get("state") == "REMOVED"
