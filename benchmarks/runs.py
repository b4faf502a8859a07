"""Discrete SAC, C51, recurrent DQN and a SAC that is killed, each beside its controls."""

from examples import local_ray

import json
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_mabuffers import DQNConfig, SACConfig

from .common.measure import in_two_processes
from .common.plots import draw_random_play, draw_seeds, plot
from .common.report import begin, print_table
from .common.returns import mean_return

SEEDS, ITERATION, LIFE = range(3), 1000, 2000
NETWORK = {"fcnet_hiddens": [64], "fcnet_activation": "relu", "head_fcnet_hiddens": [64]}
LSTM = NETWORK | {"use_lstm": True, "lstm_cell_size": 32, "max_seq_len": 16}


class Recall(gym.Env):
    """Shows a sign, then nothing for 3 to 11 steps, then asks for it. The answer pays 1 or -1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, config: Any = None) -> None:
        pass

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.answer, self.left = self.np_random.integers(2), self.np_random.integers(4, 13)
        return np.float32([2 * self.answer - 1, 0]), {}

    def step(self, action: int) -> Any:
        self.left -= 1
        reward = (1.0 if action == self.answer else -1.0) * (self.left < 0)
        return np.float32([0, self.left == 0]), reward, bool(self.left < 0), False, {}


def discrete_sac(**settings: Any) -> Any:
    config = SACConfig().env_runners(rollout_fragment_length=4).rl_module(model_config=NETWORK)
    rates = {"actor_lr": 1e-3, "critic_lr": 2e-3, "alpha_lr": 3e-3}
    return config.training(n_step=3, tau=0.02, initial_alpha=0.2, **rates, **settings)


def c51(**settings: Any) -> Any:
    config = DQNConfig().env_runners(rollout_fragment_length=8).rl_module(model_config=NETWORK)
    config.training(lr=2e-3, n_step=3, epsilon=[(0, 1.0), (4000, 0.05)], train_batch_size=128)
    return config.training(
        num_atoms=51, v_min=0, v_max=100, target_network_update_freq=200, **settings
    )


def recall(model: dict[str, Any], **settings: Any) -> Any:
    config = DQNConfig().env_runners(num_envs_per_env_runner=8).rl_module(model_config=model)
    config.training(lr=3e-3, n_step=3, epsilon=[(0, 1.0), (8000, 0.05)], train_batch_size=256)
    return config.training(target_network_update_freq=400, **settings)


def pendulum() -> Any:
    config = SACConfig().rl_module(model_config=NETWORK | {"fusionnet_hiddens": [64]})
    config.training(actor_lr=1e-3, critic_lr=2e-3, alpha_lr=1e-3, tau=0.02, train_batch_size=128)
    return config.training(store_buffer_in_checkpoints=True)


KILLED, FORGETFUL = f"killed every {LIFE:,} steps", "killed, and the temperature lost"

# Each task's env, steps, episodes of an evaluation, and methods.
TASKS: dict[str, tuple[Any, int, int, dict[str, Any]]] = {
    "CartPole": ("CartPole-v1", 16_000, 5, {
        "discrete SAC": discrete_sac,
        "dueling C51": c51,
        "C51": lambda: c51(dueling=False),
    }),
    "Recall, 8 envs": (Recall, 16_000, 100, {
        "recurrent DQN": lambda: recall(LSTM, burn_in_len=4),
        "feed-forward DQN": lambda: recall(NETWORK),
    }),
    "Pendulum": ("Pendulum-v1", 8000, 10, dict.fromkeys(["SAC", KILLED, FORGETFUL], pendulum)),
}  # fmt: skip


def build(task: str, method: str, seed: int) -> Any:
    env, _, episodes, methods = TASKS[task]
    config = methods[method]().environment(env).debugging(seed=seed)
    config.training(num_steps_sampled_before_learning_starts=ITERATION)
    config.reporting(min_sample_timesteps_per_iteration=ITERATION, min_time_s_per_iteration=0)
    config.evaluation(
        evaluation_interval=1,
        evaluation_duration=episodes,
        evaluation_config={"explore": False, "metrics_num_episodes_for_smoothing": episodes},
    )
    return config.build_algo()


def iteration(algo: Any) -> tuple[float, float]:
    """Train once. Returns the greedy return, and SAC's temperature."""
    result = algo.train()
    learned = result.get("learners", {}).get("default_policy", {})
    greedy = result["evaluation"]["env_runners"]["episode_return_mean"]
    return float(greedy), float(learned.get("alpha_value", np.nan))


def one_life(task: str, method: str, seed: int, directory: Path) -> None:
    """Go on from the checkpoint, if any, save a later one, and be killed."""
    local_ray.start()
    if (checkpoint := directory / "checkpoint").exists():
        algo = Algorithm.from_checkpoint(str(checkpoint))
    else:
        algo = build(task, method, seed)
    if method == FORGETFUL:  # As RLlib's own SAC is restored.
        algo.learner_group.foreach_learner(
            lambda learner: learner.curr_log_alpha["default_policy"].data.zero_()
        )
    points = [iteration(algo) for _ in range(LIFE // ITERATION)]
    algo.save_to_path(checkpoint)
    (directory / "points").write_text(json.dumps(points))
    os.kill(os.getpid(), signal.SIGKILL)


def curve(task: str, method: str, seed: int) -> list[tuple[float, float]]:
    steps, points = TASKS[task][1], []
    if method not in (KILLED, FORGETFUL):
        local_ray.start()
        algo = build(task, method, seed)
        return [iteration(algo) for _ in range(steps // ITERATION)]
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(steps // LIFE):
            arguments = task, method, seed, Path(directory)
            process = multiprocessing.get_context("spawn").Process(target=one_life, args=arguments)
            process.start()
            process.join()
            points += json.loads((file := Path(directory, "points")).read_text())
            file.unlink()
    return points


def main() -> None:
    begin(__doc__)
    cases = [(task, name, seed) for task in TASKS for name in TASKS[task][3] for seed in SEEDS]
    runs, rows = in_two_processes(curve, cases), []
    with plot("runs", (10, 6.4), "Three seeds each, and their mean") as figure:
        *panels, temperatures = figure.subplots(2, 2).flat
        for axes, (task, (env, *_, methods)) in zip(panels, TASKS.items(), strict=True):
            for index, method in enumerate(methods):
                points = np.array([runs[task, method, seed] for seed in SEEDS])
                steps = ITERATION * np.ones(points.shape[:2]).cumsum(1)
                for column, panel in enumerate([axes, temperatures][: 1 + (task == "Pendulum")]):
                    draw_seeds(panel, steps, points[..., column], index, method)
                rows.append([task, method, *points[:, -3:, 0].mean(1), points[..., 0].mean()])
            random = [mean_return(env, 200, 200 * seed) for seed in SEEDS]
            rows.append([task, "random play", *random, np.mean(random)])
            draw_random_play(axes, np.mean(random))
            axes.set(title=task, xlabel="env steps", ylabel="greedy return")
            axes.legend(frameon=False)
        temperatures.set(title="Pendulum", xlabel="env steps", ylabel="temperature", yscale="log")
    print_table(["task", "method", *(f"seed {seed}" for seed in SEEDS), "mean over the run"], rows)


if __name__ == "__main__":
    main()
