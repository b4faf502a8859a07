"""Sends errors back to the shards that their items came from."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..batches.policy_rows import label
from ..core import Array, Mixture, flat_update, refusals
from .client import ShardClient


def update(client: ShardClient, prio_dict: Mapping[Hashable, tuple[Any, Any]]) -> int:
    """Set priorities in the shards, or in none if any refuses its part.

    Returns the number of errors that were dropped because their shard is down.
    """
    work: dict[int, dict[Hashable, Any]] = collections.defaultdict(dict)
    for policy_id, given in prio_dict.items():
        ids, errors = _flat_update(policy_id, given)
        homes = Mixture.sources_of(ids) % len(client)
        for index in np.unique(homes).tolist():
            work[index][policy_id] = ids[homes == index], errors[homes == index]
    reachable = {index: (work[index],) for index in client.up() if index in work}
    if len(reachable) > 1:
        reachable = {index: reachable[index] for index in client.call("check_update", reachable)}
    lost = work.keys() - client.call("update", reachable).keys()
    return sum(len(ids) for index in lost for ids, _ in work[index].values())


def _flat_update(policy_id: Hashable, given: Any) -> tuple[Array, Array]:
    """Ids and errors of one length. The errors' values are for the shards to check."""
    try:
        ids, errors = flat_update(given)
        if len(ids) and Mixture.sources_of(ids).min() < 0:
            raise ValueError(f"batch_indexes must be ids, got {ids.min()}")
    except ValueError as error:
        raise refusals.located(label(policy_id), error) from None
    return ids, errors
