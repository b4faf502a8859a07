"""RLlib's replay metrics, worked out when they are asked for rather than at every call."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_AGENT_ID

from ..core.data import Array
from ..core.runs import EPISODE, ITEM, OWNER, RUN, T
from .sampling import Drawn
from .store import Store

_CHANGES = ("steps_added", "episodes_added", "steps_evicted", "episodes_evicted")


class Metrics:
    """Gives the arguments of RLlib's `_update_add_metrics` and `_update_sample_metrics`.

    Keys are strings, or the algorithm could not be saved. Counts cover the time since the
    last report; what is counted per sample describes the latest one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reported = self._totals()
        self._sampled: Counter[tuple[str, str]] = Counter()
        self._latest: dict[Hashable, Drawn] = {}

    def count(self, sample: dict[Hashable, Drawn]) -> None:
        """Note a sample. Only arrays that the caller never gets are kept."""
        self._latest = {
            module: drawn._replace(
                data={"n_step": drawn.data.get("n_step", drawn.lengths > 0).copy()}
            )
            for module, drawn in sample.items()
        }
        for module, drawn in sample.items():
            steps = np.bincount(drawn.about[:, OWNER], drawn.lengths)
            for owner in np.flatnonzero(steps).tolist():
                self._sampled["agent", self._agent(owner)] += int(steps[owner])
                self._sampled["module", str(module)] += int(steps[owner])

    def _agent(self, owner: int) -> str:
        agent = self._store.agents[owner]
        return str(DEFAULT_AGENT_ID if agent is None else agent)

    def _totals(self) -> Counter[tuple[str, str, str]]:
        store, totals = self._store, Counter[tuple[str, str, str]]()
        for (module, owner), rows in store.rows_added.items():
            evicted = store.runs[module].evicted[owner].tolist()
            counts = (rows, store.runs_added[module, owner], *evicted)
            for change, count in zip(_CHANGES, counts, strict=True):
                totals["agent", self._agent(owner), change] += count
                totals["module", str(module), change] += count
        evicted = store.table.selector.head, store.episodes_added - store.episodes
        for change, count in zip(
            _CHANGES, (store.steps_added, store.episodes_added, *evicted), strict=True
        ):
            totals["env", "", change] = count
        return totals

    def of_adding(self) -> dict[str, Any]:
        totals, before = self._totals(), self._reported
        self._reported = totals
        report: dict[str, Any] = {
            f"{kind}_to_num_{change}": {} for kind in ("agent", "module") for change in _CHANGES
        }
        for (kind, name, change), total in totals.items():
            count = total - before[kind, name, change]
            if kind == "env":
                report["num_" + change.replace("steps", "env_steps")] = count
            else:
                report[f"{kind}_to_num_{change}"][name] = count
        return report

    def of_sampling(self) -> dict[str, Any] | None:
        sampled, latest = self._sampled, self._latest
        if not latest:
            return None
        self._sampled, self._latest = Counter(), {}
        links, about, n_step = (
            np.concatenate(arrays)
            for arrays in zip(
                *((d.links, d.about, d.data["n_step"]) for d in latest.values()), strict=True
            )
        )
        modules = np.arange(len(latest)).repeat([len(d.links) for d in latest.values()])
        runs = links[:, RUN] * len(latest) + modules
        steps = runs + (links[:, T] << 32)
        report: dict[str, Any] = {
            "num_env_steps_sampled": sum(n for (k, _), n in sampled.items() if k == "module"),
            "num_episodes_per_sample": len(np.unique(about[:, EPISODE])),
            "num_env_steps_per_sample": len(np.unique(links[:, ITEM])),
            "sampled_n_step": float(n_step.mean()),
            "num_resamples": 0,
        }
        owners = about[:, OWNER]
        selections = {
            "agent": {self._agent(owner): owners == owner for owner in np.unique(owners).tolist()},
            "module": {str(module): modules == index for index, module in enumerate(latest)},
        }
        for kind, chosen in selections.items():
            counts = {name: count for (k, name), count in sampled.items() if k == kind}
            zeros = dict.fromkeys(counts, 0)
            figures = {
                "num_steps_sampled": counts,
                "num_episodes_per_sample": zeros | _distinct(runs, chosen),
                "num_steps_per_sample": zeros | _distinct(steps, chosen),
                "sampled_n_step": {name: float(n_step[own].mean()) for name, own in chosen.items()},
                "num_resamples": zeros,
            }
            report |= {f"{kind}_to_{figure}": values for figure, values in figures.items()}
        return report


def _distinct(values: Array, chosen: dict[str, Array]) -> dict[str, int]:
    return {name: len(np.unique(values[own])) for name, own in chosen.items()}
