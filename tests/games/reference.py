"""MuZero's targets in plain Python, for the tests and the benchmark to compare with."""

import math
import random

import numpy as np


def value_target(game, index, td_steps, discount):
    moves = len(game.actions)
    if index >= moves:
        return 0.0
    stop = min(index + td_steps, moves - 1 if game.truncated else moves)
    total = 0.0
    for move in range(index, min(stop + 1, moves)):
        term = game.root_values[move] if move == stop else game.rewards[move]
        sign = 1 if game.to_plays[move] == game.to_plays[index] else -1
        total += sign * term * discount ** (move - index)
    return total


def targets(game, index, unroll_steps, td_steps, discount):
    moves, width = len(game.actions), len(game.policies[0])
    steps = range(index, index + unroll_steps + 1)
    return {
        "observations": game.observations[index],
        "actions": [game.actions[i] if i < moves else random.randrange(width) for i in steps[:-1]],
        "target_rewards": [game.rewards[i] if i < moves else 0.0 for i in steps[:-1]],
        "target_values": [value_target(game, i, td_steps, discount) for i in steps],
        "target_policies": [game.policies[i] if i < moves else [1 / width] * width for i in steps],
        "policy_mask": [float(i < moves) for i in steps],
        "value_mask": [float(i < moves or not game.truncated) for i in steps],
    }


def sample(positions, batch_size, *options):
    """A uniform batch from a list of (game, index)."""
    rows = [targets(*position, *options) for position in random.choices(positions, k=batch_size)]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def two_hot(value, low, high, size):
    scaled = min(max((value - low) / (high - low), 0), 1)
    position = size * (math.sqrt(scaled + 1) - 1) / (math.sqrt(2) - 1)
    return [max(0, 1 - abs(position - i)) for i in range(size + 1)]
