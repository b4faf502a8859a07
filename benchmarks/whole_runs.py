"""Whole trainings beside Stable-Baselines3 and RLlib, in env steps a CPU second."""

from examples import local_ray

import torch

from .common.report import Ratio, begin, print_table, some_of
from .common.trainers import CASES, SB3, speeds


def main() -> None:
    names = begin(__doc__, cases=some_of(CASES)).cases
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
