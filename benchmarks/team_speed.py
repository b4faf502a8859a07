"""QMIX on foraging beside a plain PyTorch loop, in env steps a CPU second.

All have EPyMARL's networks with agent ids, and update on 32 episodes for each episode played. Ours
keeps its prioritized replay, TD(lambda) and normalization, which the plain loop does not have.
"""

from examples import local_ray, qmix_foraging

import functools

import torch

from rllib_mabuffers import QMIXConfig

from .common.plain_qmix import PlainQMIX
from .common.report import Ratio, begin, print_table
from .common.trainers import Case, RLlibTrainer, speeds

PLAIN, STEPS = "a plain loop", 2000


def ours(envs: int, seed: int) -> RLlibTrainer:
    config = QMIXConfig().environment(qmix_foraging.ENV).training(agent_ids=True)
    return RLlibTrainer(config.env_runners(num_envs_per_env_runner=envs), seed, STEPS)


def main() -> None:
    begin(__doc__)
    local_ray.start()
    torch.set_num_threads(1)
    trainers = {
        "ours, 1 env": functools.partial(ours, 1),
        "ours, 8 envs": functools.partial(ours, 8),
        PLAIN: functools.partial(PlainQMIX, qmix_foraging.ENV, steps=STEPS),
    }
    found = speeds(Case("QMIX on foraging", trainers))
    rows = [[name, rate, Ratio(rate / found[PLAIN])] for name, rate in found.items()]
    print_table(["", "env steps a CPU second", "this / a plain loop"], rows)


if __name__ == "__main__":
    main()
