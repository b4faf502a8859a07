"""Trains two DQN agents on CartPole in three ways, each for the same time, and plots the gain.

The ways are RLlib as it comes, RLlib with our buffer's type, and our `DQNConfig`.
"""

from examples import local_ray

import argparse
import gc
import time
import tracemalloc
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from ray import cloudpickle
from ray.rllib.algorithms import dqn
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.utils import replay_buffers
from tqdm import tqdm

import rllib_mabuffers

STEPS, BUFFER, OURS = 40_000, "MultiAgentPrioritizedEpisodeReplayBuffer", "our DQNConfig"
SETUPS = {
    "RLlib": (dqn.DQNConfig, BUFFER),
    "our buffer": (dqn.DQNConfig, f"rllib_mabuffers.{BUFFER}"),
    OURS: (rllib_mabuffers.DQNConfig, BUFFER),
}


def cartpoles(setup: str, agents: int, capacity: int = 50_000) -> Any:
    """Each agent has a pole and a policy of its own, and learns from prioritized replay."""
    config, kind = SETUPS[setup]
    return (
        config()
        .environment(MultiAgentCartPole, env_config={"num_agents": agents})
        .multi_agent(
            policies=[f"p{agent}" for agent in range(agents)],
            policy_mapping_fn=lambda agent, *_, **__: f"p{agent}",
        )
        .training(
            replay_buffer_config={"type": kind, "capacity": capacity, "alpha": 0.6, "beta": 0.4}
        )
    )


class Run:
    """A training, and its `curve`: the env steps, CPU seconds and mean return of an agent."""

    def __init__(self, setup: str, seed: int, n_step: int = 10) -> None:
        network = {"fcnet_hiddens": [64], "fcnet_activation": "relu", "head_fcnet_hiddens": [64]}
        self.algo = (
            cartpoles(setup, agents=2)
            .env_runners(rollout_fragment_length=16)
            .rl_module(model_config=network)
            .reporting(
                min_sample_timesteps_per_iteration=400,
                min_time_s_per_iteration=0,
                metrics_num_episodes_for_smoothing=10,
            )
            .debugging(seed=seed, log_level="ERROR")
            .training(
                n_step=n_step,
                lr=[[0, 2e-3], [STEPS, 1e-4]],
                td_error_loss_fn="mse",
                train_batch_size=128,
                num_steps_sampled_before_learning_starts=200,
                target_network_update_freq=200,
                epsilon=[(0, 1.0), (4000, 0.02)],
            )
            .build_algo()
        )
        self.steps, self.seconds, self.mean_return, self.curve = 0, 0.0, np.nan, []
        self.train()
        self.seconds, self.curve = 0.0, []  # The first iteration loads or compiles our kernels.
        self._untimed = self.steps

    def train(self) -> None:
        start = time.process_time()
        result = self.algo.train()
        self.seconds += time.process_time() - start
        self.steps = int(result["num_env_steps_sampled_lifetime"])
        if not np.isnan(total := result["env_runners"].get("episode_return_mean", np.nan)):
            self.mean_return = total / 2
        self.curve.append((self.steps, self.seconds, self.mean_return))

    @property
    def speed(self) -> float:
        return (self.steps - self._untimed) / self.seconds


def bytes_per_step(package: Any, episodes: list[Any], capacity: int = 5000) -> float:
    """What a buffer of `package` has allocated, once it is full of copies of `episodes`.

    At this capacity none of our arrays is a memory map, which `tracemalloc` would miss.
    """
    played, count = cloudpickle.dumps(episodes), 0
    getattr(package, BUFFER)(capacity).add(
        cloudpickle.loads(played)
    )  # Code is not the steps' memory.
    tracemalloc.start()
    buffer = getattr(package, BUFFER)(capacity)
    while count < capacity:
        for episode in cloudpickle.loads(played):
            episode.id_, count = str(count), count + episode.env_steps()
            buffer.add([episode])
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / buffer.get_num_timesteps()


def random_return(seed: int, episodes: int = 500) -> float:
    env, rng, total = gym.make("CartPole-v1"), np.random.default_rng(seed), 0.0
    for episode in range(episodes):
        env.reset(seed=seed * episodes + episode)
        ended = False
        while not ended:
            _, reward, terminated, truncated, _ = env.step(rng.integers(2))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def plot(runs: dict[str, Run], sizes: dict[str, float], random: float, path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    returns, speeds, memory = figure.subplots(1, 3, width_ratios=(2, 1, 1))
    for index, (setup, run) in enumerate(runs.items()):
        returns.plot(*np.transpose(run.curve)[1:], f"C{index}", linewidth=2, label=setup)
        for axes, value in ((speeds, run.speed), (memory, sizes[setup])):
            bar = axes.bar(setup.replace(" ", "\n"), value, color=f"C{index}")
            axes.bar_label(bar, fmt="{:,.0f}")
            axes.margins(y=0.1)
    returns.axhline(random, color="grey", linestyle="--", label="random play")
    returns.set(title="An agent's return on CartPole", xlabel="CPU seconds", ylim=(0, 520))
    figure.legend(loc="outside lower left", ncols=4, frameon=False)
    speeds.set(title="Env steps a CPU second")
    memory.set(title="Bytes of replay an env step")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="for our config")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("demo.png"))
    args = parser.parse_args()
    if not args.plot.parent.is_dir():
        parser.error(f"there is no directory {args.plot.parent}")

    print("Starting Ray. The first run also compiles the kernels.")
    local_ray.start()
    torch.set_num_threads(1)  # Networks this small gain nothing from more.
    runs = {setup: Run(setup, args.seed) for setup in SETUPS}
    with tqdm(total=args.steps, desc="training in turns", unit=" steps") as bar:
        while bar.n < args.steps:
            runs[OURS].train()
            for run in runs.values():
                while run.seconds < runs[OURS].seconds:
                    run.train()
            bar.update(min(args.steps, runs[OURS].steps) - bar.n)
    episodes = runs["RLlib"].algo.env_runner.sample(num_episodes=10)
    for run in runs.values():
        run.algo.stop()
    sizes = dict.fromkeys(SETUPS, bytes_per_step(rllib_mabuffers, episodes))
    sizes["RLlib"] = bytes_per_step(replay_buffers, episodes)

    random = random_return(args.seed)
    print(f"\n{'':<14}{'mean return':>12}{'env steps/s':>14}{'replay bytes/step':>20}")
    print(f"{'random play':<14}{random:>12.0f}")
    for setup, run in runs.items():
        print(f"{setup:<14}{run.mean_return:>12.0f}{run.speed:>14,.0f}{sizes[setup]:>20,.0f}")
    plot(runs, sizes, random, args.plot)
    print(f"\nThe plot is in {args.plot}.")


if __name__ == "__main__":
    main()
