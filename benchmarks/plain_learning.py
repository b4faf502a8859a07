"""How soon the plain DQN example reaches a mean return of 400, beside random play."""

from examples import plain_dqn

import time

from .common.report import begin, print_table

GOAL, SECONDS = 400, 300


def run(seed: int, steps: int, learns: bool) -> list[float]:
    """The seconds, steps and mean return at the goal, or when the time or the steps run out."""
    start = time.monotonic()
    for done, mean in plain_dqn.train(seed, steps, learns):
        figures = [time.monotonic() - start, f"{done:,}", mean]
        if mean >= GOAL or figures[0] > SECONDS:
            break
    return figures


def main() -> None:
    begin(__doc__)
    rows = [[f"DQN, seed {seed}", *run(seed, 10**7, True)] for seed in range(3)]
    rows.append(["random play", *run(0, 100_000, False)])
    print_table(["", "seconds", "env steps", "mean return"], rows)


if __name__ == "__main__":
    main()
