"""DQN by self-play on PettingZoo's tic-tac-toe, against a league of its own past selves.

Run it again with the same --checkpoints, and it goes on where it stopped.
"""

import argparse
import contextlib
import functools
import random
import shutil
from pathlib import Path

with contextlib.suppress(ModuleNotFoundError):  # A copy of this file runs without it.
    from examples import local_ray  # noqa: F401  It keeps Ray on this machine.

import numpy as np
import torch
from pettingzoo.classic import tictactoe_v3
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_mabuffers import DQNConfig

PLAYERS = ("player_1", "player_2")
FREEZE_EVERY = 4  # Iterations between new members of the league.
LEAGUE_SIZE = 5


def seat(agent, episode, *, opponents, **_):
    """The module that plays as `agent`. The main one meets an opponent drawn from the league."""
    draw = random.Random(episode.id_)  # So that both agents of a game see the same draw.
    main_player, opponent = draw.choice(PLAYERS), draw.choice(opponents)
    return "main" if agent == main_player else opponent


def new_algorithm(seed):
    return (
        DQNConfig()
        .environment(tictactoe_v3.env)
        .multi_agent(
            policies={"main"},
            policies_to_train=["main"],
            policy_mapping_fn=functools.partial(seat, opponents=["main"]),
        )
        .env_runners(num_envs_per_env_runner=8, rollout_fragment_length=2)
        .rl_module(model_config={"fcnet_hiddens": [128], "head_fcnet_hiddens": [128]})
        .training(
            lr=0.001,
            epsilon=[[0, 1.0], [10_000, 0.2]],
            train_batch_size=256,
            target_network_update_freq=500,
            # The opponents' moves are stored as the main module's, which learns from both sides.
            replay_buffer_config={"capacity": 50_000, "store_others_as": "main"},
            store_buffer_in_checkpoints=True,
        )
        .reporting(min_sample_timesteps_per_iteration=2000, min_time_s_per_iteration=0)
        .debugging(seed=seed)
        .build_algo()
    )


def freeze_a_copy(algo):
    """Let a copy of the main module join the league, and retire the oldest if it is full."""
    name, main = f"past_{algo.iteration:05}", algo.get_module("main")
    league = [*sorted(set(algo.config.policies) - {"main"}), name]
    mapping = functools.partial(seat, opponents=league[-LEAGUE_SIZE:])
    algo.add_module(name, RLModuleSpec.from_module(main), new_agent_to_module_mapping_fn=mapping)
    algo.set_state({"learner_group": {"learner": {"rl_module": {name: main.get_state()}}}})
    for retired in league[:-LEAGUE_SIZE]:
        algo.remove_module(retired)


def greedy(module):
    """A player that makes the module's best legal move."""

    def move(obs, _rng):
        batch = {name: torch.as_tensor(values)[None] for name, values in obs.items()}
        return module.forward_inference({"obs": batch})["actions"].item()

    return move


def random_move(obs, rng):
    return rng.choice(np.flatnonzero(obs["action_mask"]))


def against_random(move, games, seed=0):
    """The shares of games that `move` wins and loses, moving first in half of them."""
    env, rng, outcomes = tictactoe_v3.env(), np.random.default_rng(seed), []
    for game in range(games):
        env.reset()
        ours = PLAYERS[game % 2]
        while not any(env.terminations.values()):
            player = env.agent_selection
            env.step((move if player == ours else random_move)(env.observe(player), rng))
        outcomes.append(env.rewards[ours])
    return outcomes.count(1) / games, outcomes.count(-1) / games


def train(directory, iterations, seed=0):
    """Train until there have been `iterations` in all, and yield (algorithm, result) after each."""
    directory = directory.expanduser().resolve()
    saved = sorted(directory.glob("iteration_*"))
    algo = Algorithm.from_checkpoint(str(saved[-1])) if saved else new_algorithm(seed)
    try:
        while algo.iteration < iterations:
            result = algo.train()
            if algo.iteration % FREEZE_EVERY == 0:
                freeze_a_copy(algo)
            if algo.iteration % FREEZE_EVERY == 0 or algo.iteration == iterations:
                save(algo, directory)
            yield algo, result
    finally:
        algo.stop()


def save(algo, directory):
    """Replace the checkpoint, in such a way that a whole one is there at every moment."""
    older, draft = list(directory.glob("iteration_*")), directory / "saving"
    shutil.rmtree(draft, ignore_errors=True)
    algo.save_to_path(draft)
    draft.rename(directory / f"iteration_{algo.iteration:05}")
    for checkpoint in older:
        shutil.rmtree(checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=24, help="in all, of 2,000 moves each")
    parser.add_argument("--checkpoints", type=Path, default=Path("league_checkpoints"))
    args = parser.parse_args()
    for algo, result in train(args.checkpoints, args.iterations):
        won, lost = against_random(greedy(algo.get_module("main")), games=200)
        print(
            f"{result['num_env_steps_sampled_lifetime']:>7,.0f} moves, "
            f"{len(algo.config.policies) - 1} in the league. "
            f"Against random play: won {won:.0%}, lost {lost:.0%}"
        )


if __name__ == "__main__":
    main()
