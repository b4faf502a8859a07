"""RLlib's replay metrics, worked out when they are asked for rather than at every call."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_AGENT_ID

from ..core import Array, Mixture, Part, Trajectories, nests

_CHANGES = ("steps_added", "episodes_added", "steps_evicted", "episodes_evicted")


class Metrics:
    """Gives the arguments of RLlib's `_update_add_metrics` and `_update_sample_metrics`.

    Keys are strings, or the algorithm could not be saved. Counts cover the time since the
    last report; what is counted per sample describes the latest one. A report names the agents
    and modules that have rows, and the modules that had some at the last report.
    """

    def __init__(self, trajectories: Trajectories) -> None:
        self._env_reported = trajectories.counts()
        self._reported = {m: trajectories.group_counts(m) for m in trajectories.known_groups}
        self._held = trajectories.held_groups
        self._sampled: Counter[Hashable] = Counter()
        self._latest: dict[Hashable, tuple[Array, ...]] = {}

    def count(self, parts: dict[Hashable, Part], has_demonstrations: bool) -> None:
        """Count a sample for the next report, without any demonstrations in it."""
        self._latest = {}
        for module, part in parts.items():
            facts = part.runs, part.t, part.episodes, part.env_steps, part.agents, part.lengths
            if has_demonstrations:
                facts = nests.select(facts, Mixture.sources_of(part.ids) == 0)
            if count := len(lengths := facts[-1]):
                self._latest[module] = (
                    (*facts[:-1], np.ones(count)) if part.has_sequences else facts
                )
                self._sampled[module] += int(lengths.sum()) if part.has_sequences else count

    def report(self, trajectories: Trajectories) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """The arguments for adding, and those for sampling if there has been a sample."""
        held = trajectories.held_groups
        agents: dict[str, Array] = {}
        sampled: Counter[str] = Counter()
        for agent, counts in trajectories.take_agent_counts().items():
            agents[_name(agent)] = agents.get(_name(agent), 0) + np.array(counts)
            sampled[_name(agent)] += counts.steps_sampled
        modules = {}
        for module in dict.fromkeys([*self._held, *held]):
            now = trajectories.group_counts(module)
            modules[str(module)] = np.subtract(now, self._reported.get(module, 0))
            self._reported[module] = now
        self._held = held
        before, self._env_reported = self._env_reported, trajectories.counts()
        adding: dict[str, Any] = {}
        for index, change in enumerate(_CHANGES):
            count = self._env_reported[index] - before[index]
            adding["num_" + change.replace("steps", "env_steps")] = count
            for kind, changes in (("agent", agents), ("module", modules)):
                adding[f"{kind}_to_num_{change}"] = {n: int(c[index]) for n, c in changes.items()}
        return adding, self._sampling_arguments(dict(+sampled)) if self._latest else None

    def _sampling_arguments(self, by_agent: dict[str, int]) -> dict[str, Any]:
        by_module, latest = {str(m): steps for m, steps in self._sampled.items()}, self._latest
        self._sampled, self._latest = Counter(), {}
        runs, t, episodes, env_steps, agents, n_step = map(
            np.concatenate, zip(*latest.values(), strict=True)
        )
        modules = np.arange(len(latest)).repeat([len(facts[0]) for facts in latest.values()])
        runs = runs * len(latest) + modules
        steps = runs + (t << 32)
        report: dict[str, Any] = {
            "num_env_steps_sampled": sum(by_module.values()),
            "num_episodes_per_sample": len(np.unique(episodes)),
            "num_env_steps_per_sample": len(np.unique(env_steps)),
            "sampled_n_step": float(n_step.mean()),
            "num_resamples": 0,
        }
        names = np.array([_name(agent) for agent in agents], object)
        selections = {  # An agent that has left since the sample is not in `by_agent`.
            "agent": {name: names == name for name in dict.fromkeys(names) if name in by_agent},
            "module": {str(module): modules == index for index, module in enumerate(latest)},
        }
        for (kind, chosen), counts in zip(selections.items(), (by_agent, by_module), strict=True):
            zeros = dict.fromkeys(counts, 0)
            figures = {
                "num_steps_sampled": counts,
                "num_episodes_per_sample": zeros | _distinct(runs, chosen),
                "num_steps_per_sample": zeros | _distinct(steps, chosen),
                "sampled_n_step": {
                    name: float(n_step[rows].mean()) for name, rows in chosen.items()
                },
                "num_resamples": zeros,
            }
            report |= {f"{kind}_to_{figure}": values for figure, values in figures.items()}
        return report


def _name(agent: Hashable) -> str:
    return str(DEFAULT_AGENT_ID if agent is None else agent)


def _distinct(values: Array, chosen: dict[str, Array]) -> dict[str, int]:
    return {name: len(np.unique(values[rows])) for name, rows in chosen.items()}
