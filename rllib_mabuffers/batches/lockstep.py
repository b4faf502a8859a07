"""Cuts a multi-agent batch into items of whole env steps."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from ..core import Array, GroupRows, Items, nests, options, prioritization, refusals
from .cutting import split
from .output import plain_batch
from .policy_rows import (
    BEGINS,
    OFFSET,
    PolicyRows,
    as_multi_agent,
    check_states,
    flat_column,
    label,
    read_policy_rows,
    row_weights,
)

_Episode = tuple[Any, int]  # An eps_id, and how often it has been used before.


def timeslices(batch: MultiAgentBatch | SampleBatch, k: int) -> list[MultiAgentBatch]:
    """Cut `batch` into batches of `k` env steps, as lockstep mode does.

    Env steps are found from `eps_id` and `t`. No slice crosses an episode, so an episode's last
    may be shorter, and episodes keep their order. The slices share nothing with `batch`.
    """
    warn = refusals.Warner()
    by_policy = read_policy_rows(as_multi_agent(batch), warn)
    if not by_policy:
        return []
    items = cut_lockstep(by_policy, options.integer("k", k), False, warn)
    assert items.steps is not None
    slices = [MultiAgentBatch({}, steps) for steps in items.steps.tolist()]
    for policy_id, group_rows in items.by_group.items():
        assert group_rows.lengths is not None
        group_rows.data.pop(OFFSET, None)
        ends = group_rows.lengths.cumsum()
        for piece, end, rows in zip(
            slices, ends.tolist(), group_rows.lengths.tolist(), strict=True
        ):
            if rows:
                data = copy.deepcopy(nests.select(group_rows.data, slice(end - rows, end)))
                piece.policy_batches[policy_id] = plain_batch(data, rows, None)
    return slices


def cut_lockstep(
    by_policy: Mapping[Hashable, PolicyRows], limit: int, weighted: bool, warn: refusals.Warner
) -> Items:
    """Items of up to `limit` env steps of one episode. Rows are in order of step, then agent."""
    times, agents, weights = [], [], []
    runs: list[tuple[list[_Episode], Array]] = []
    for policy_id, policy_rows in by_policy.items():
        try:
            episodes, t, agent = _coordinates(policy_rows)
            weights.append(row_weights(policy_rows) if weighted else None)
        except ValueError as error:
            raise refusals.located(label(policy_id), error) from None
        runs.append(_episode_runs(episodes, t, agent))
        times.append(t)
        agents.append(agent)
    order_of = _episode_order([names for names, _ in runs])
    episode_numbers = [
        np.array([order_of[name] for name in names]).repeat(rows) for names, rows in runs
    ]
    step_of_row, new_episode = _number_steps(np.concatenate(episode_numbers), np.concatenate(times))
    firsts, steps = split(new_episode, limit)
    item_of_step = np.arange(len(steps)).repeat(steps)

    by_group, prioritized, done = {}, [], 0
    for (policy_id, policy_rows), agent, weight in zip(
        by_policy.items(), agents, weights, strict=True
    ):
        step = step_of_row[done : done + policy_rows.rows]
        done += policy_rows.rows
        item = item_of_step[step]
        lengths = np.bincount(item, minlength=len(steps))
        data = dict(policy_rows.data)
        if BEGINS in data:  # Rows of different agents alternate, so each is its own sequence.
            check_states(policy_rows, slice(None), warn)
            data[BEGINS] = np.ones(policy_rows.rows, bool)
        if limit > 1:
            data[OFFSET] = (step - firsts[item]).astype(np.int32)
        if policy_rows.rows > 1:
            order = np.lexsort((step,) if agent is None else (agent, step))
            data, weight = nests.select(data, order), None if weight is None else weight[order]
        by_group[policy_id] = GroupRows(data, policy_rows.rows, lengths)
        if weight is not None:
            prioritized.append((weight, lengths))
    return Items(
        len(steps),
        by_group,
        steps,
        prioritization.mean_priorities(len(steps), prioritized) if prioritized else None,
    )


def _coordinates(policy_rows: PolicyRows) -> tuple[Array, Array, Array | None]:
    """The `eps_id`, `t` and `agent_index` columns. Only the last may be missing."""
    episodes, t = flat_column(policy_rows, "eps_id"), flat_column(policy_rows, "t")
    if episodes is None or t is None:
        missing = [repr(name) for name in ("eps_id", "t") if name not in policy_rows.data]
        raise ValueError(f"column {' and '.join(missing)} is missing, by which env steps are found")
    if t.dtype.kind not in "iuf":
        raise ValueError(f"column 't' has dtype {t.dtype}, expected numbers")
    return episodes, t, flat_column(policy_rows, "agent_index")


def _episode_runs(episodes: Array, t: Array, agents: Array | None) -> tuple[list[_Episode], Array]:
    """The episode of each run of rows, and the runs' lengths.

    When an agent's `t` goes back under the same `eps_id`, the id has been reused.
    """
    if len(t) == 1:
        return [(episodes.item(), 0)], np.ones(1, np.int64)
    begins = np.ones(len(t), bool)
    begins[1:] = episodes[1:] != episodes[:-1]
    if agents is None:
        starts, lengths = split(begins, len(t))
        return [(episode, 0) for episode in episodes[starts].tolist()], lengths
    begins[1:] |= (agents[1:] != agents[:-1]) | (t[1:] <= t[:-1])
    starts, lengths = split(begins, len(t))
    columns = (episodes[starts], agents[starts], t[starts], t[starts + lengths - 1])
    names: list[_Episode] = []
    seen: dict[Any, tuple[int, float]] = {}
    for episode, agent, first, last in zip(*(c.tolist() for c in columns), strict=True):
        uses, before = seen.get((episode, agent), (0, -np.inf))
        uses += first <= before
        seen[episode, agent] = uses, last
        names.append((episode, uses))
    return names, lengths


def _episode_order(orders: list[list[_Episode]]) -> dict[_Episode, int]:
    """Number the episodes in order of arrival, given the order in which each policy has them.

    A policy may have no rows in some episodes, so no single policy's order is complete.
    """
    merged = list(dict.fromkeys(orders[0]))
    for order in orders[1:]:
        known, ahead_of = set(merged), {}
        unknown: list[_Episode] = []
        for episode in dict.fromkeys(order):
            if episode not in known:
                unknown.append(episode)
            else:
                ahead_of[episode], unknown = unknown, []
        merged = [each for last in merged for each in (*ahead_of.get(last, ()), last)] + unknown
    return {episode: rank for rank, episode in enumerate(merged)}


def _number_steps(episode_numbers: Array, times: Array) -> tuple[Array, Array]:
    """The env step of each row, and for each env step whether it is its episode's first."""
    order = np.lexsort((times, episode_numbers))
    episode_numbers, times = episode_numbers[order], times[order]
    new_episode, new_step = np.ones((2, len(order)), bool)
    new_episode[1:] = episode_numbers[1:] != episode_numbers[:-1]
    new_step[1:] = new_episode[1:] | (times[1:] != times[:-1])
    step_of_row = np.empty(len(order), np.int64)
    step_of_row[order] = new_step.cumsum() - 1
    return step_of_row, new_episode[new_step]
