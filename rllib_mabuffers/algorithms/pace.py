"""Keeps training in step with sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Pace:
    """Decides whether the runners may sample and whether the learner may train.

    Once replay has been given `start` steps, each further one is worth `intensity` steps of
    training. The learner gets at most one batch ahead of that, and the runners pause once it is
    `slack` steps behind. Without an `intensity`, neither waits for the other.
    """

    start: int
    intensity: float
    slack: float = math.inf
    collected: int = 0
    """The steps that this replay has been given. They are restored only with the buffer."""
    backlog: float = 0.0
    """The steps of training that are due."""

    @property
    def may_train(self) -> bool:
        return self.collected >= self.start and self.backlog >= 0

    @property
    def may_sample(self) -> bool:
        return self.backlog < self.slack

    def count_sampled(self, steps: int) -> None:
        self.collected += steps
        self.backlog += self.intensity * min(steps, max(0, self.collected - self.start))

    def count_trained(self, steps: int) -> None:
        self.backlog = self.backlog - steps if self.intensity else 0.0

    def wait_for_more(self) -> None:
        """Train no more until another step has been sampled."""
        self.collected, self.backlog = min(self.collected, self.start - 1), 0.0


def steps_in(episodes: Sequence[Any], config: Any) -> int:
    """The steps of `episodes`, as the config's `count_steps_by` counts them."""
    by_agent = config.count_steps_by == "agent_steps"
    return sum(each.agent_steps() if by_agent else each.env_steps() for each in episodes)
