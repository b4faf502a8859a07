"""The demo's DQN on full buffers, RLlib's beside ours: the time of a step, and memory."""

from examples import demo, local_ray

import pickle
from typing import Any

import torch

from .measure import Ratio, in_turn, print_table, resident
from .setups import SETUPS, prioritized

CAPACITY = 30_000


def fill(buffer: Any, played: bytes) -> float:
    """Add fresh copies of the episodes until the buffer is full. Returns the MB that it took."""
    before, count = resident(), 0
    while count < CAPACITY:
        episodes = pickle.loads(played)
        for episode in episodes:
            episode.id_, count = str(count), count + episode.env_steps()
        buffer.add(episodes)
    return (resident() - before) / 1e6


def main() -> None:
    print(f"Filling each buffer with {CAPACITY:,} steps, and timing training steps in turn.\n")
    local_ray.start()
    torch.set_num_threads(1)
    algos, memory = {}, {}
    for name in SETUPS:
        config = demo.with_settings(prioritized(name, CAPACITY), seed=0)
        algos[name] = config.training(num_steps_sampled_before_learning_starts=0).build_algo()
    played = pickle.dumps(algos["RLlib"].env_runner.sample(num_episodes=20))
    for name, algo in algos.items():
        algo.training_step()  # Compiled code and the optimizer are not the buffer's memory.
        # Start a new episode: RLlib's buffer can crash on one whose first steps it has evicted.
        algo.env_runner.sample(num_episodes=1)
        memory[name] = fill(algo.local_replay_buffer, played)
    times = in_turn({name: algo.training_step for name, algo in algos.items()}, 5, 0.4)
    rows = [[n, memory[n], time / 1000, Ratio(times["RLlib"] / time)] for n, time in times.items()]
    print_table(["", "buffer, MB", "a training step, ms", "speed-up"], rows)
    for algo in algos.values():
        algo.stop()


if __name__ == "__main__":
    main()
