"""DQN with hindsight on bit flipping, and with demonstrations on a maze, each beside without."""

from examples import local_ray

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tree

from rllib_mabuffers import DQNConfig

from .common.measure import in_two_processes
from .common.plots import draw_seeds, plot
from .common.report import begin, print_table

SEEDS, BITS, SIDE = range(3), 15, 8
ENVS, GAMES = 16, 100


class BitFlipping(gym.Env):
    """Flip one bit a step until all match the goal. Every other step costs 1."""

    observation_space = gym.spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], gym.spaces.MultiBinary(BITS))
    )
    action_space = gym.spaces.Discrete(BITS)

    def __init__(self, config: Any = None) -> None:
        pass

    def observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        (self.bits, self.goal), self.left = (
            self.np_random.integers(2, size=(2, BITS), dtype=np.int8),
            BITS,
        )
        return self.observe(), {}

    def step(self, action: int) -> Any:
        self.bits[action] ^= 1
        self.left, solved = self.left - 1, bool(matches(self.bits, self.goal))
        return self.observe(), solved - 1.0, solved, not (solved or self.left), {}


def matches(achieved: np.ndarray, desired: np.ndarray, _: Any = None) -> np.ndarray:
    return (achieved == desired).all(-1)


class Maze(gym.Env):
    """Walk from one corner of a square to the far one, through a gap in a wall. Only that pays."""

    observation_space = gym.spaces.Box(0, 1, (SIDE * SIDE,))
    action_space = gym.spaces.Discrete(4)

    def __init__(self, config: Any = None) -> None:
        pass

    def observe(self) -> np.ndarray:
        return np.float32(np.arange(SIDE * SIDE) == self.at[0] * SIDE + self.at[1])

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.at, self.left = (0, 0), 5 * SIDE
        return self.observe(), {}

    def step(self, action: int) -> Any:
        row, column = np.clip(
            np.add(self.at, [(1, 0), (0, 1), (-1, 0), (0, -1)][action]), 0, SIDE - 1
        )
        if row != SIDE // 2 or column == SIDE // 2:
            self.at = row, column
        self.left, solved = self.left - 1, bool(self.at == (SIDE - 1, SIDE - 1))
        return self.observe(), float(solved), solved, not (solved or self.left), {}


def demonstrations(seed: int) -> dict[str, np.ndarray]:
    """Ten episodes of a player that knows the way, but makes every fifth move at random."""
    env, rng, rows = Maze(), np.random.default_rng(seed), []
    for _ in range(10):
        (obs, _), done = env.reset(), False
        while not done:
            row, column = env.at
            aim = SIDE // 2 if row <= SIDE // 2 else SIDE - 1
            best = 0 if column == aim else 1 if column < aim else 3
            action = rng.integers(4) if rng.random() < 0.2 else best
            new_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, new_obs, terminated, truncated))
            obs, done = new_obs, terminated or truncated
    names = ["obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"]
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def share_solved(module: Any, kind: type, seed: int) -> float:
    """By greedy play. The maze has no chance in it, so one game says all."""
    envs = [kind() for _ in range(GAMES if kind is BitFlipping else 1)]
    running = {env: env.reset(seed=seed + n)[0] for n, env in enumerate(envs)}
    solved = 0
    while running:
        batch = tree.map_structure(lambda *own: torch.tensor(np.stack(own)), *running.values())
        actions = module.forward_inference({"obs": batch})["actions"].tolist()
        steps = {env: env.step(action) for env, action in zip(running, actions, strict=True)}
        solved += sum(step[2] for step in steps.values())
        running = {env: step[0] for env, step in steps.items() if not (step[2] or step[3])}
    return solved / len(envs)


def run(kind: type, is_on: bool, seed: int) -> list[tuple[int, float]]:
    """(env steps, share solved) after each iteration."""
    local_ray.start()
    replay: dict[str, Any] = {"capacity": 100_000, "alpha": 0}
    if is_on and kind is BitFlipping:
        replay["hindsight"] = {
            "reward_fn": lambda *own: matches(*own) - 1.0,
            "terminated_fn": matches,
        }
    elif is_on:
        replay["demonstrations"] = demonstrations(seed)
    steps, per_iteration = (64_000, 4000) if kind is BitFlipping else (24_000, 1000)
    network = {"fcnet_hiddens": [256], "fcnet_activation": "relu", "head_fcnet_hiddens": []}
    algo = (
        DQNConfig()
        .environment(kind)
        .env_runners(num_envs_per_env_runner=ENVS, rollout_fragment_length=1)
        .rl_module(model_config=network)
        .reporting(min_sample_timesteps_per_iteration=per_iteration)
        .training(
            gamma=0.9,
            lr=0.002,
            epsilon=[(0, 1.0), (10_000, 0.1)],
            train_batch_size_per_learner=256,
            target_network_update_freq=20 * ENVS,
            replay_buffer_config=replay,
        )
        .debugging(seed=seed)
        .build_algo()
    )
    curve = []
    for iteration in range(steps // per_iteration):
        done = int(algo.train()["num_env_steps_sampled_lifetime"])
        curve.append((done, share_solved(algo.get_module(), kind, GAMES * iteration)))
    algo.stop()
    return curve


def main() -> None:
    begin(__doc__)
    tasks = {BitFlipping: "hindsight", Maze: "demonstrations"}
    curves = in_two_processes(run, itertools.product(tasks, (True, False), SEEDS))
    rows = []
    with plot("sparse", (10, 3.6), "Three seeds each, and their mean") as figure:
        for axes, (kind, feature) in zip(figure.subplots(1, 2), tasks.items(), strict=True):
            for index, name in enumerate((f"with {feature}", f"without {feature}")):
                points = np.array([curves[kind, not index, seed] for seed in SEEDS])
                draw_seeds(axes, points[..., 0], 100 * points[..., 1], index, name)
                solved = (own[own[:, 1] >= 0.9, 0] for own in points)
                firsts = "; ".join(f"{own[0]:,.0f}" if len(own) else "never" for own in solved)
                ends = "; ".join(f"{share:.0%}" for share in points[:, -1, 1])
                rows.append([f"{kind.__name__} {name}", firsts, ends])
            axes.set(title=kind.__name__, xlabel="env steps", ylabel="% solved by greedy play")
            axes.legend(frameon=False)
    print_table(["seeds 0, 1 and 2", "env steps until 90% solved", "solved at the end"], rows)


if __name__ == "__main__":
    main()
