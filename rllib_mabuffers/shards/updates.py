"""Sends errors back to the shards that their items came from."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ..batches.policy_rows import label
from ..core.common.errors import located
from ..core.common.nests import Array, as_values
from ..core.selection.selector import Selector
from .client import ShardClient
from .parcel import generations_of


def update(client: ShardClient, prio_dict: Mapping[Hashable, tuple[Any, Any]]) -> int:
    """Set priorities in all shards or in none. Returns how many errors found their shard lost."""
    work: dict[int, dict[Hashable, Any]] = collections.defaultdict(dict)
    for policy_id, given in prio_dict.items():
        ids, errors = _flat_update(policy_id, given)
        homes = generations_of(ids) % len(client)
        for index in np.unique(homes).tolist():
            work[index][policy_id] = ids[homes == index], errors[homes == index]
    reachable = {index: (work[index],) for index in client.up() if index in work}
    if len(reachable) > 1:
        reachable = {index: reachable[index] for index in client.call("check_update", reachable)}
    lost = work.keys() - client.call("update", reachable).keys()
    return sum(len(ids) for index in lost for ids, _ in work[index].values())


def _flat_update(policy_id: Hashable, given: Any) -> tuple[Array, Array]:
    """Ids and errors of one length. Their values are for the shards to check."""
    try:
        ids, errors = map(as_values, given)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{label(policy_id)}: expected (batch_indexes, td_errors)") from None
    flat = []

    def count_none(flat_ids: Array) -> slice:
        flat.append(flat_ids)
        return slice(0)

    try:
        Selector().check_update(ids, errors, count_none)
        if len(flat[0]) and generations_of(flat[0]).min() < 0:
            raise ValueError(f"batch_indexes must be ids, got {flat[0].min()}")
    except ValueError as error:
        raise located(label(policy_id), error) from None
    return flat[0], np.array(errors, np.float64).ravel()
