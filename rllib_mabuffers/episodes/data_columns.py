"""The columns of a data set, as an episode buffer stores them, and back."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..compat.chunks import OUTPUT
from ..compat.columns import SCHEMA
from ..compat.modules import StoredModules
from ..core import Data, nests
from ..datasets.cutting import FlatRuns


def imported(runs: FlatRuns, stored: StoredModules, state_key: Hashable) -> FlatRuns:
    """Further columns become extra model outputs. With a `state_key`, states go into the infos."""
    if stored.modules_to_store is not None:
        homes = nests.objects([stored.home_of(module) for module in runs.modules])
        runs = runs._replace(modules=homes).only(np.array([home is not None for home in homes]))
    data, end = dict(runs.data), dict(runs.end)
    for columns, rows in ((data, len(data["rewards"])), (end, len(runs.lengths))):
        columns.setdefault("infos", SCHEMA.blank("infos", np.empty(0, object), rows))
        if state_key is not None and "state" in columns:
            pairs = zip(columns["infos"], nests.unbatched(columns.pop("state")), strict=True)
            columns["infos"] = nests.objects([info | {state_key: state} for info, state in pairs])
    end.pop("state", None)
    plain: dict[str, Any] = {
        name: data.pop(name) for name in ("obs", "actions", "rewards", "infos")
    }
    plain["rewards"] = plain["rewards"].astype(np.float64, copy=False)
    return runs._replace(
        data=plain | {OUTPUT + name: values for name, values in data.items()}, end=end
    )


def public_names(data: Data) -> Data:
    """Extra model outputs under their own names, except where another column has that name."""
    plain = {name: values for name, values in data.items() if not name.startswith(OUTPUT)}
    return plain | {name.removeprefix(OUTPUT): values for name, values in data.items()} | plain
