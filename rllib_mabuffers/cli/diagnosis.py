"""What may explain a failed run: non-finite values, episodes, actions and high priorities."""

from typing import Any

import numpy as np

from ..core import Array, Dump, chunks, snapshots

_TOP_ROWS, _MOST_ACTIONS = 5, 32


class Diagnosis:
    """The findings on one policy's rows.

    Args:
        ends: The observations after its runs, if the buffer links rows into runs.
        buffer: The dump of the buffer that holds them.
    """

    def __init__(self, group: snapshots.GroupSummary, ends: Dump | None, buffer: Dump) -> None:
        self._group, self._ends, self._frames = group, ends, buffer.get("frames", ())
        self._count = group.figures["rows"]
        self._rewards = self._column("rewards")
        self._facts = (
            self._stated_facts() if ends is None else snapshots.run_facts(group.rows, ends)
        )
        owners = [] if ends is None else np.unique(self._facts.owners).tolist()
        self._sharers = {n: str(buffer["episodes"]["agents"][n]) for n in owners if len(owners) > 1}
        """The agents by their numbers, if several have rows here."""
        self.values = self._episode_values() | self._action_values()
        """The arrays whose spread is of interest."""

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "non_finite": self._non_finite(),
            "highest_priorities": self._highest(),
        }
        if self._sharers:
            rows = np.bincount(self._facts.owners)
            figures["agent_rows"] = {name: rows.item(n) for n, name in self._sharers.items()}
        if (endings := self._facts.endings) is not None:
            figures["terminated"] = int(np.count_nonzero(endings & chunks.TERMINATED))
            figures["truncated"] = int(np.count_nonzero(endings & chunks.TRUNCATED))
        for name, values in self.values.items():
            if name.startswith("actions") and values.dtype.kind != "f":
                taken, counts = np.unique(values, return_counts=True)
                if len(taken) <= _MOST_ACTIONS:
                    by_action = dict(zip(map(str, taken.tolist()), counts.tolist(), strict=True))
                    figures.setdefault("action_counts", {})[name] = by_action
        return figures

    def _column(self, *names: str) -> Any:
        """The first of these columns that has one number a row, or None."""
        for name in names:
            values = self._group.rows["columns"].get(name, {}).get("values")
            if values and values.dtype.kind in "biuf" and np.prod(values.shape) == self._count:
                return values.read().ravel()
        return None

    def _stated_facts(self) -> Any:
        """The facts of rows that are not linked, as far as their columns say. Others are None."""
        episodes, agents, steps = map(self._column, ("eps_id", "agent_index", "t"))
        terminated, truncated = self._column("terminateds", "terminals"), self._column("truncateds")
        runs = endings = None
        if terminated is not None:
            endings = (terminated != 0) * chunks.TERMINATED
            endings += 0 if truncated is None else (truncated != 0) * chunks.TRUNCATED
        if episodes is not None and steps is not None and endings is not None:
            keys = np.column_stack([episodes] if agents is None else [episodes, agents])
            runs = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        unknown: Any = runs, episodes, steps, endings, None, None
        return snapshots.RunFacts(*unknown)

    def _episode_values(self) -> dict[str, Array]:
        """The returns and lengths of the agents' episodes that have ended and are wholly held."""
        runs, _, steps, endings, *_ = self._facts
        if runs is None or self._rewards is None:
            return {}
        last, lengths = np.flatnonzero(endings), np.bincount(runs)
        whole = runs[last][lengths[runs[last]] == steps[last] + 1]
        return {"returns": np.bincount(runs, self._rewards)[whole], "lengths": lengths[whole]}

    def _action_values(self) -> dict[str, Array]:
        return {
            path: column["values"].read().ravel()
            for path, column in snapshots.leaf_columns(self._group.rows)
            if path.split(".")[0] == "actions"
            and column["kind"] == "array"
            and column["values"].dtype.kind in "iuf"
        }

    def _non_finite(self) -> dict[str, Any]:
        """For each column that has some, their count and the oldest row with one."""
        counts = {
            p: snapshots.non_finite_counts(c, self._frames)
            for p, c in snapshots.leaf_columns(self._group.rows)
        }
        for path, column in snapshots.leaf_columns(self._ends) if self._ends else ():
            if (by_end := snapshots.non_finite_counts(column, self._frames)) is not None:
                counts[f"last {path}"] = np.append(by_end, 0)[self._facts.end_slots]
        return {
            path: {"count": int(own.sum()), **self._place(int(own.nonzero()[0][0]))}
            for path, own in counts.items()
            if own is not None and own.any()
        }

    def _highest(self) -> list[dict[str, Any]]:
        """The rows of highest priority, unless all priorities are equal.

        A sequence's steps share a priority, and so do new rows. Of those, large rewards come first.
        """
        if (priorities := self._group.row_priorities) is None or not np.ptp(priorities):
            return []
        found, sizes = [], priorities if self._rewards is None else np.abs(self._rewards)
        for row in np.lexsort([-sizes, -priorities])[:_TOP_ROWS].tolist():
            reward = np.nan if self._rewards is None else float(self._rewards[row])
            own = {
                "priority": priorities.item(row),
                "reward": reward if np.isfinite(reward) else None,
            }
            found.append(own | self._place(row))
        return found

    def _place(self, row: int) -> dict[str, Any]:
        episodes, steps = self._facts.episodes, self._facts.steps
        known = {"episode": episodes, "step": steps}
        place = {name: own.item(row) for name, own in known.items() if own is not None}
        if self._sharers:
            place["agent"] = self._sharers[self._facts.owners.item(row)]
        return {"row": row} | place
