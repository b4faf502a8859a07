"""R2D2 on CartPole without velocities, beside Ape-X and with two of its parts switched off."""

from examples import local_ray
from examples.r2d2_cartpole import GOAL, STEPS, r2d2_config, without_velocities

import argparse
import time
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
import tree
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from benchmarks.apex_settings import steps
from benchmarks.measure import PLOTS, cpu_seconds, print_machine, print_table
from rllib_mabuffers import ApexDQNConfig
from rllib_mabuffers.algorithms.apex_networks import ApexModule

EPISODES = 50
SHARED_WITH_APEX = (
    "env", "num_env_runners", "num_envs_per_env_runner", "rollout_fragment_length", "n_step",
    "gamma", "lr", "adam_epsilon", "value_rescaling", "td_error_loss_fn", "train_batch_size",
    "training_intensity", "target_network_update_freq", "num_steps_sampled_before_learning_starts",
    "optimizer", "min_sample_timesteps_per_iteration",
)  # fmt: skip


class ZeroedStates(ApexModule):
    """It acts with its memory, but learns each sequence from a blank one."""

    def _forward_train(self, batch):
        blank = tree.map_structure(torch.zeros_like, batch["state_in"])
        return super()._forward_train({**batch, "state_in": blank})


def zeroed_states():
    """Without a burn-in either, and with as many steps that have a loss."""
    config = r2d2_config()
    length = config.model_config["max_seq_len"] - config.burn_in_len
    model = config.model_config | {"max_seq_len": length}
    config.rl_module(rl_module_spec=RLModuleSpec(ZeroedStates), model_config=model)
    return config.training(burn_in_len=0)


def apex():
    """R2D2's settings, with a dense layer in the place of the LSTM."""
    r2d2 = r2d2_config()
    config = ApexDQNConfig().update_from_dict({name: r2d2[name] for name in SHARED_WITH_APEX})
    network = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu", "head_fcnet_hiddens": [64]}
    replay = {"capacity": r2d2.replay_buffer_config["capacity"]}
    return config.rl_module(model_config=network).training(replay_buffer_config=replay)


CONFIGS = {
    "R2D2": r2d2_config,
    "zeroed states": zeroed_states,
    "uniform replay": lambda: r2d2_config().training(replay_buffer_config={"alpha": 0}),
    "Ape-X": apex,
}


def mean_return(module=None) -> float:
    """Of greedy play, or without a module of random play, from the same starts every time."""
    envs = gym.vector.SyncVectorEnv([without_velocities] * EPISODES)
    seen, returns, playing = envs.reset(seed=0)[0], np.zeros(EPISODES), np.ones(EPISODES, bool)
    envs.action_space.seed(0)
    state = module.get_initial_state() if module else {}
    state = {name: own.expand(EPISODES, *own.shape) for name, own in state.items()}
    while playing.any():
        actions, batch = envs.action_space.sample(), {"obs": torch.tensor(seen)}
        if module:
            batch = {"obs": batch["obs"][:, None], "state_in": state} if state else batch
            out = module.forward_inference(batch)
            actions, state = out["actions"].numpy().ravel(), out.get("state_out")
        seen, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def run(name: str, seed: int, most: int) -> np.ndarray:
    """For each iteration: the steps sampled and trained so far, its time and CPU time, a return."""
    algorithm, rows = CONFIGS[name]().debugging(seed=seed).build_algo(), []
    while not rows or rows[-1][0] < most:
        start, cpu = time.perf_counter(), cpu_seconds()
        counts = steps(algorithm.train())
        spent = time.perf_counter() - start, cpu_seconds() - cpu
        rows.append([*counts, *spent, mean_return(algorithm.get_module())])
    algorithm.stop()
    print(name, seed, [round(row[-1]) for row in rows], flush=True)
    return np.array(rows)


def summary(runs: list[np.ndarray]) -> list:
    """The rates leave out each run's first iteration, in which Ray's workers start."""
    firsts = [own[own[:, -1] >= GOAL, 0][:1] for own in runs]
    sampled, trained = sum(own[-1, :2] - own[0, :2] for own in runs)
    seconds, cpu = sum(own[1:, 2:4].sum(0) for own in runs)
    return [
        ", ".join(f"{first[0] / 1000:.0f}" if len(first) else "never" for first in firsts),
        ", ".join(f"{own[-5:, -1].mean():.0f}" for own in runs),
        *(sampled / seconds, trained / seconds, cpu / sampled * 1e3),
    ]


def plot(runs: dict[str, list[np.ndarray]], random: float, path: Path) -> None:
    figure, axes = plt.subplots(1, len(runs), sharey=True, figsize=(11, 3))
    for own, (name, seeds) in zip(axes, runs.items(), strict=True):
        for seed, rows in enumerate(seeds):
            own.plot(rows[:, 0] / 1000, rows[:, -1], label=f"seed {seed}")
        own.axhline(GOAL, color="black", linestyle="--", linewidth=1, label="solved")
        own.axhline(random, color="gray", linestyle=":", label="random play")
        own.set(title=name, xlabel="thousand env steps", xlim=0, ylim=(0, 520))
    axes[0].set(ylabel=f"mean return of {EPISODES} greedy episodes")
    axes[-1].legend(loc="center")
    figure.savefig(path, dpi=100, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS, help="for each run")
    parser.add_argument("--plot", type=Path, default=PLOTS / "r2d2_memory.png")
    args = parser.parse_args()
    print_machine()
    local_ray.start(num_cpus=3, log_to_driver=False)
    runs = {name: [run(name, seed, args.steps) for seed in range(args.seeds)] for name in CONFIGS}
    plot(runs, random := mean_return(), args.plot)
    header = [f"thousand steps to {GOAL}", "return in the last 5 iterations", "sampled steps/s"]
    header += ["trained steps/s", "CPU ms a sampled step"]
    print_table(["", *header], [[name, *summary(own)] for name, own in runs.items()])
    print(f"Random play returns {random:.0f}.")


if __name__ == "__main__":
    main()
