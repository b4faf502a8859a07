"""RLlib's replay metrics, worked out when they are asked for rather than at every call."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_AGENT_ID

from ..core.common.nests import Array
from ..core.runs.links import EPISODE, ITEM, OWNER, RUN, STEP
from ..core.runs.owners import ROWS_SAMPLED
from .sampling import Drawn
from .store import Store

_CHANGES = ("steps_added", "episodes_added", "steps_evicted", "episodes_evicted")
_NOTHING = (0, 0, 0, 0)


class Metrics:
    """Gives the arguments of RLlib's `_update_add_metrics` and `_update_sample_metrics`.

    Keys are strings, or the algorithm could not be saved. Counts cover the time since the
    last report; what is counted per sample describes the latest one. A report names the agents
    and modules that have rows, and the modules that had some at the last report.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._env_reported = self._env_totals()
        self._reported = {module: store.totals(module) for module in store.runs_added}
        self._held = list(store.runs)
        self._sampled: Counter[Hashable] = Counter()
        self._latest: dict[Hashable, Drawn] = {}

    def count(self, sample: dict[Hashable, Drawn]) -> None:
        """Note a sample. Only arrays that the caller never gets are kept."""
        self._latest = {
            module: drawn._replace(
                data={"n_step": drawn.data.get("n_step", drawn.lengths > 0).copy()}, earlier=None
            )
            for module, drawn in sample.items()
        }
        for module, drawn in sample.items():
            self._sampled[module] += int(drawn.lengths.sum())
            by_owner = np.bincount(drawn.about[:, OWNER], drawn.lengths).astype(np.int64)
            self._store.owners.counts[: len(by_owner), ROWS_SAMPLED] += by_owner

    def report(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The arguments for adding, and those for sampling if there has been a sample."""
        store = self._store
        agents: dict[str, Array] = {}
        for agent, counts in store.owners.take_counts().items():
            agents[_name(agent)] = agents.get(_name(agent), 0) + np.array(counts)
        modules = {}
        for module in dict.fromkeys([*self._held, *store.runs]):
            before, self._reported[module] = self._reported.get(module), store.totals(module)
            modules[str(module)] = np.subtract(self._reported[module], before or _NOTHING)
        self._held = list(store.runs)
        before, self._env_reported = self._env_reported, self._env_totals()
        adding: dict[str, Any] = {}
        for index, change in enumerate(_CHANGES):
            count = self._env_reported[index] - before[index]
            adding["num_" + change.replace("steps", "env_steps")] = count
            for kind, changes in (("agent", agents), ("module", modules)):
                adding[f"{kind}_to_num_{change}"] = {n: int(c[index]) for n, c in changes.items()}
        sampled = {name: int(c[ROWS_SAMPLED]) for name, c in agents.items() if c[ROWS_SAMPLED]}
        return adding, self._of_sampling(sampled) if self._latest else None

    def _env_totals(self) -> tuple[int, int, int, int]:
        store = self._store
        evicted = store.table.selector.head, store.episodes_added - store.episodes
        return store.steps_added, store.episodes_added, *evicted

    def _of_sampling(self, by_agent: dict[str, int]) -> dict[str, Any]:
        by_module, latest = {str(m): steps for m, steps in self._sampled.items()}, self._latest
        self._sampled, self._latest = Counter(), {}
        links, about, n_step = (
            np.concatenate(arrays)
            for arrays in zip(
                *((d.links, d.about, d.data["n_step"]) for d in latest.values()), strict=True
            )
        )
        modules = np.arange(len(latest)).repeat([len(d.links) for d in latest.values()])
        runs = links[:, RUN] * len(latest) + modules
        steps = runs + (links[:, STEP] << 32)
        report: dict[str, Any] = {
            "num_env_steps_sampled": sum(by_module.values()),
            "num_episodes_per_sample": len(np.unique(about[:, EPISODE])),
            "num_env_steps_per_sample": len(np.unique(links[:, ITEM])),
            "sampled_n_step": float(n_step.mean()),
            "num_resamples": 0,
        }
        # An agent that has left since the sample is not in `by_agent`, nor is its number's heir.
        owners, agents = about[:, OWNER], self._store.owners.agents
        names = {_name(agents[owner]): owner for owner in np.unique(owners).tolist()}
        selections = {
            "agent": {name: owners == owner for name, owner in names.items() if name in by_agent},
            "module": {str(module): modules == index for index, module in enumerate(latest)},
        }
        for (kind, chosen), counts in zip(selections.items(), (by_agent, by_module), strict=True):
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


def _name(agent: Hashable) -> str:
    return str(DEFAULT_AGENT_ID if agent is None else agent)


def _distinct(values: Array, chosen: dict[str, Array]) -> dict[str, int]:
    return {name: len(np.unique(values[own])) for name, own in chosen.items()}
