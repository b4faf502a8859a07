"""MuZero on CartPole-v1: Ray actors play, a replay buffer holds the games, and torch learns."""

from examples import local_ray

import argparse
import collections
import contextlib
import time
from typing import Any

import gymnasium
import numpy as np
import ray
import torch

from .actors import EPS, Player, Reanalyser, Storage
from .learner import Learner
from .network import DISCOUNT, ENV
from .replays import HOMES

REPLAY = {"window_size": 1000, "unroll_steps": 5, "td_steps": 20, "discount": DISCOUNT}
PRIORITIES = {"alpha": 0.6, "beta": 0.4, "eps": EPS}
BATCH_SIZE = 256
GAMES_BEFORE_TRAINING = 50
GAMES_IN_MEAN = 50
STEPS_BETWEEN_PUBLISHING = 20

Curve = list[tuple[float, float]]
"""Seconds since the start, and the mean return of the latest self-play games."""


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.muzero", description=__doc__)
    add = parser.add_argument
    add("--replay", choices=HOMES, default="ray", help="a Ray actor, or the gRPC server")
    add("--minutes", type=float, default=5.0, help="stop after this long")
    add("--steps", type=int, default=np.inf, help="stop after this many training steps")
    add("--target-return", type=float, default=np.inf, help="stop at this mean return")
    add("--plot", metavar="FILE", help="draw the learning curve (needs matplotlib)")
    add("--actors", type=int, default=2)
    add("--envs", type=int, default=32, help="games that each actor plays at once")
    add("--simulations", type=int, default=16, help="of the search, for each move")
    add("--reanalyse", action="store_true", help="add an actor that searches old games again")
    add("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def random_return(seed: int, games: int = 500) -> float:
    env = gymnasium.make(ENV)
    env.reset(seed=seed)
    env.action_space.seed(seed)
    total = 0.0
    for _ in range(games):
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, ended = total + reward, terminated or truncated
        env.reset()
    return total / games


def train(args: argparse.Namespace, replay: Any, start: float) -> Curve:
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    learner = Learner()
    storage = Storage.remote(learner.network.get_weights())
    players = [
        Player.remote(f"player {i}", args.envs, args.simulations, [args.seed, i])
        for i in range(args.actors)
    ]
    running = [player.play.remote(storage, replay) for player in players]
    actors = [*players, storage]
    if args.reanalyse:
        reanalyser = Reanalyser.remote(args.simulations, [args.seed, args.actors])
        running.append(reanalyser.run.remote(storage, replay))
        actors.insert(0, reanalyser)
    returns: collections.deque[float] = collections.deque(maxlen=GAMES_IN_MEAN)
    curve: Curve = []
    next_report = 0.0
    try:
        while time.monotonic() - start < args.minutes * 60:
            ray.get(ray.wait(running, timeout=0)[0])  # An actor returns only by failing.
            if replay.num_games() < GAMES_BEFORE_TRAINING:
                time.sleep(0.05)
                continue
            for _ in range(STEPS_BETWEEN_PUBLISHING):
                batch = replay.sample(BATCH_SIZE)
                replay.update_priorities(batch["batch_indexes"], learner.train(batch))
            returns += ray.get(storage.publish.remote(learner.steps, learner.network.get_weights()))
            if len(returns) < GAMES_IN_MEAN:
                continue
            seconds, mean = time.monotonic() - start, float(np.mean(returns))
            curve.append((seconds, mean))
            if mean >= args.target_return or learner.steps >= args.steps:
                break
            if seconds >= next_report:
                next_report = seconds + 10
                games = replay.stats()["Replay Buffer/Total number of games"]
                progress = f"{learner.steps:6} steps {games:6.0f} games"
                print(f"{seconds:4.0f} s {progress}   return {mean:5.1f}", flush=True)
        if args.reanalyse:
            print(f"Games reanalysed: {ray.get(storage.count_reanalysed.remote())}", flush=True)
    finally:
        for actor in actors:
            ray.kill(actor)
    return curve


def plot(curve: Curve, baseline: float, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.transpose(curve), label=f"self-play, mean of the last {GAMES_IN_MEAN} games")
    axes.axhline(3 * baseline, color="gray", linestyle=":", label="three times random")
    axes.axhline(baseline, color="gray", linestyle="--", label=f"random policy ({baseline:.1f})")
    axes.set(title=f"MuZero on {ENV}", xlabel="wall time, start-up included (s)", ylabel="return")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    figure.savefig(path, dpi=130)


def main(arguments: list[str] | None = None) -> Curve:
    args = parse(arguments)
    start = time.monotonic()
    baseline = random_return(args.seed)
    print(f"A random policy's return is {baseline:.1f}.", flush=True)
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            local_ray.start(num_cpus=args.actors + 2, object_store_memory=200 * 2**20)
            stack.callback(ray.shutdown)
        replay = stack.enter_context(HOMES[args.replay](REPLAY | PRIORITIES | {"seed": args.seed}))
        curve = train(args, replay, start)
    if not curve:
        raise SystemExit("Time ran out before training began. Raise --minutes.")
    seconds, mean = curve[-1]
    print(f"After {seconds:.0f} s the return is {mean:.1f}, {mean / baseline:.1f} times random.")
    if args.plot:
        plot(curve, baseline, args.plot)
    return curve


if __name__ == "__main__":
    main()
