"""What the learner is trained towards: n-step values, unrolled windows and two-hot bins."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core import Array, kernel, options, prefetch

_SPAN = math.sqrt(2.0) - 1.0


class Support(NamedTuple):
    """`size + 1` bins from `low` to `high`, which lie closer together towards `low`.

    >>> support = Support(0.0, 10.0, 4)
    >>> support.encode(np.array([10.0])).tolist()
    [[0.0, 0.0, 0.0, 0.0, 1.0]]
    >>> round(float(support.decode(support.encode(np.array([3.0])))[0]), 4)
    3.0
    """

    low: float
    high: float
    size: int

    def encode(self, values: Array) -> Array:
        """`values` as weights on two neighbouring bins, along a new last axis."""
        flat = np.ascontiguousarray(values, np.float32).reshape(-1)
        bins = np.zeros((len(flat), self.size + 1), np.float32)
        _two_hot(flat, float(self.low), float(self.high), bins)
        return bins.reshape(*np.shape(values), self.size + 1)

    def decode(self, weights: Array) -> Array:
        """The values that distributions over the bins stand for."""
        position = np.asarray(weights) @ np.arange(self.size + 1)
        scaled = (position * _SPAN / self.size + 1.0) ** 2 - 1.0
        return np.asarray(self.low + scaled * (self.high - self.low))


def optional_support(name: str, value: Any) -> Support | None:
    """A support from ``(low, high, size)`` or a dict of those, or None."""
    if value is None:
        return None
    if isinstance(value, Mapping) and set(value) == set(Support._fields):
        value = [value[field] for field in Support._fields]
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise ValueError(f"{name} must be (low, high, size), got {value!r}")
    low, high = (options.number(f"a bound of {name}", bound, -math.inf) for bound in value[:2])
    if not 0 < high - low < math.inf:
        raise ValueError(f"{name} must have low below high, got {value!r}")
    return Support(low, high, options.integer(f"the size of {name}", value[2]))


@kernel
def _two_hot(values: Array, low: float, high: float, bins: Array) -> None:
    size = bins.shape[1] - 1
    for i in range(len(values)):
        scaled = (values[i] - low) / (high - low)
        scaled = min(scaled, 1.0) if scaled > 0.0 else 0.0
        position = size * ((math.sqrt(scaled + 1.0) - 1.0) / _SPAN)
        below = min(int(position), size - 1)
        bins[i, below] = below + 1 - position
        bins[i, below + 1] = position - below


def value_targets(
    rewards: Array, root_values: Array, to_plays: Array,
    lengths: Array, truncated: Array, td_steps: int, discount: float,
) -> Array:  # fmt: skip
    """The value target of every move of some games, which are laid end to end.

    The cost does not depend on `td_steps` or on the number of players.
    """
    players = np.sort(to_plays).searchsorted(to_plays)  # Numbered below the number of moves.
    return _block_sums(rewards, root_values, players, lengths, truncated, td_steps, discount)


@kernel
def _block_sums(
    rewards: Array, root_values: Array, players: Array,
    lengths: Array, truncated: Array, td_steps: int, discount: float,
) -> Array:  # fmt: skip
    """Value targets, from two passes over each block of `td_steps` moves.

    A target's rewards are the rest of its own block and the start of the next. With the other
    players' rewards negated, each part is twice the mover's sum less the sum of all. A sliding
    sum would be shorter, but a large reward would spoil its precision after leaving the window.
    """
    count = len(rewards)
    powers = np.ones(min(td_steps, count) + 1)
    for k in range(1, len(powers)):
        powers[k] = powers[k - 1] * discount
    targets, rests = np.empty(count, np.float32), np.empty(count)
    # By player: the sum from the move `next_move` to the block's end, and the sum beyond it.
    own_rest, next_move, own_beyond = np.zeros(count), np.zeros(count, np.int64), np.zeros(count)
    end = 0
    for game in range(len(lengths)):
        start, end = end, end + lengths[game]
        horizon = end
        if truncated[game]:
            horizon = end - 1
            targets[horizon] = root_values[horizon]
        for first in range(start, horizon, td_steps):
            edge = min(first + td_steps, horizon)
            rest = 0.0
            for here in range(edge - 1, first - 1, -1):
                mover = players[here]
                gap = next_move[mover] - here
                later = powers[gap] * own_rest[mover] if gap > 0 else 0.0
                own_rest[mover], next_move[mover] = rewards[here] + later, here
                rest = rewards[here] + discount * rest
                rests[here] = 2.0 * own_rest[mover] - rest
            stop, beyond = edge, 0.0
            for here in range(first, edge):
                mover = players[here]
                if here > first and stop < horizon:
                    term = powers[stop - edge] * rewards[stop]
                    own_beyond[players[stop]] += term
                    beyond += term
                    stop += 1
                total = rests[here] + powers[edge - here] * (2.0 * own_beyond[mover] - beyond)
                if stop < end:
                    sign = 1.0 if players[stop] == mover else -1.0
                    total += sign * powers[stop - here] * root_values[stop]
                targets[here] = total
            for move in range(edge, stop):
                own_beyond[players[move]] = 0.0
    return targets


@kernel
def total_values(rewards: Array, to_plays: Array, lengths: Array, discount: float) -> Array:
    """Each game's discounted return, as the player who made its first move sees it."""
    totals = np.empty(len(lengths))
    end = 0
    for game in range(len(lengths)):
        start, end, total = end, end + lengths[game], 0.0
        for move in range(end - 1, start - 1, -1):
            sign = 1.0 if to_plays[move] == to_plays[start] else -1.0
            total = sign * rewards[move] + discount * total
        totals[game] = total
    return totals


@kernel
def unroll(
    positions: Array, moves_left: Array, truncated: Array,
    actions: Array, rewards: Array, values: Array, policies: Array, out_actions: Array,
) -> tuple[Array, Array, Array, Array, Array]:  # fmt: skip
    """Read the unrolled targets that start at each of `positions`.

    `actions`, `rewards`, `values` and `policies` are the stored ring buffers. `moves_left` and
    `truncated` have an entry for each position. The actions are written into `out_actions`, of
    shape (B, K), whose entries past a game's end stay as they are. Returns the rewards, values,
    policies, policy mask and value mask.
    """
    count, steps = out_actions.shape
    size, width = policies.shape
    out_rewards = np.zeros((count, steps), np.float32)
    out_values = np.zeros((count, steps + 1), np.float32)
    out_policies = np.empty((count, steps + 1, width), np.float32)
    policy_mask = np.ones((count, steps + 1), np.float32)
    value_mask = np.ones((count, steps + 1), np.float32)
    slots = positions % size
    for i in range(count):
        if i + 8 < count:
            ahead = slots[i + 8]
            prefetch(actions, ahead)
            prefetch(rewards, ahead)
            prefetch(values, ahead)
            prefetch(policies, ahead * width)
        slot, played = slots[i], max(0, min(moves_left[i], steps + 1))
        for k in range(played):
            if k < steps:
                out_actions[i, k], out_rewards[i, k] = actions[slot], rewards[slot]
            out_values[i, k] = values[slot]
            for action in range(width):
                out_policies[i, k, action] = policies[slot, action]
            slot = slot + 1 if slot + 1 < size else 0
        for k in range(played, steps + 1):
            out_policies[i, k, :] = 1.0 / width
            policy_mask[i, k] = 0.0
            value_mask[i, k] = 0.0 if truncated[i] else 1.0
    return out_rewards, out_values, out_policies, policy_mask, value_mask
