"""Whole trainings beside Stable-Baselines3 and RLlib, in env steps a CPU second."""

from examples import local_ray

import argparse
import statistics
import time

import torch

from .measure import Ratio, print_machine, print_table
from .trainers import CASES, SB3, WARM_UP, Case

ROUNDS, SECONDS = 7, 1.2


def speeds(case: Case) -> dict[str, float]:
    """The median of some rounds, in each of which every trainer has a turn, after its warm-up."""
    trainers = {name: make(0) for name, make in case.trainers.items()}
    if len(set((sizes := {n: own.trained_weights() for n, own in trainers.items()}).values())) > 1:
        raise RuntimeError(f"the networks of {case.title} differ in size: {sizes}")
    rates: dict[str, list[float]] = {name: [] for name in trainers}
    for trainer in trainers.values():
        while trainer.steps <= WARM_UP:
            trainer.train()
    for _ in range(ROUNDS):
        for name, trainer in trainers.items():
            first, start = trainer.steps, time.process_time()
            while (elapsed := time.process_time() - start) < SECONDS:
                trainer.train()
            rates[name].append((trainer.steps - first) / elapsed)
    for trainer in trainers.values():
        trainer.stop()
    return {name: statistics.median(own) for name, own in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    print_machine()
    local_ray.start()
    torch.set_num_threads(1)
    rows = []
    for name in names:
        found = speeds(CASES[name])
        peers = [found.get(peer) for peer in (SB3, "RLlib")]
        ratios = [peer and Ratio(found["ours"] / peer) for peer in peers]
        rows.append([CASES[name].title, found["ours"], *peers, *ratios])
    header = ["env steps a CPU second", "ours", "Stable-Baselines3", "RLlib"]
    print_table([*header, "ours / Stable-Baselines3", "ours / RLlib"], rows)


if __name__ == "__main__":
    main()
