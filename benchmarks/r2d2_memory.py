"""R2D2 on CartPole without velocities, beside Ape-X and with two of its parts switched off."""

from examples import local_ray
from examples.r2d2_cartpole import GOAL, STEPS, r2d2_config, without_velocities

import time

import numpy as np
import torch
import tree
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_mabuffers import ApexDQNConfig
from rllib_mabuffers.algorithms.apex_networks import ApexModule

from .common.apex import steps
from .common.measure import cpu_seconds
from .common.plots import draw_random_play, plot
from .common.report import begin, print_table
from .common.returns import mean_return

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


def greedy_return(module) -> float:
    state = {name: own.expand(EPISODES, -1, -1) for name, own in module.get_initial_state().items()}

    def act(seen: np.ndarray) -> np.ndarray:
        obs = torch.tensor(seen)
        batch = {"obs": obs[:, None], "state_in": state} if state else {"obs": obs}
        out = module.forward_inference(batch)
        state.update(out.get("state_out", {}))
        return out["actions"].numpy().ravel()

    return mean_return(without_velocities, EPISODES, 0, act)


def run(name: str, seed: int, most: int) -> np.ndarray:
    """For each iteration: the steps sampled and trained so far, its time and CPU time, a return."""
    algorithm, rows = CONFIGS[name]().debugging(seed=seed).build_algo(), []
    while not rows or rows[-1][0] < most:
        start, cpu = time.perf_counter(), cpu_seconds()
        counts = steps(algorithm.train())
        spent = time.perf_counter() - start, cpu_seconds() - cpu
        rows.append([*counts, *spent, greedy_return(algorithm.get_module())])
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


def draw(runs: dict[str, list[np.ndarray]], random: float) -> None:
    with plot("r2d2_memory", (10, 3)) as figure:
        panels = figure.subplots(1, len(runs), sharey=True)
        for axes, (name, seeds) in zip(panels, runs.items(), strict=True):
            for seed, rows in enumerate(seeds):
                axes.plot(rows[:, 0] / 1000, rows[:, -1], label=f"seed {seed}")
            axes.axhline(GOAL, color="black", linestyle=":", linewidth=1, label="solved")
            draw_random_play(axes, random)
            axes.set(title=name, xlabel="thousand env steps", xlim=0, ylim=(0, 520))
        panels[0].set(ylabel=f"mean return of {EPISODES} greedy episodes")
        panels[-1].legend(loc="center")


def main() -> None:
    most = {"type": int, "default": STEPS, "help": "for each run"}
    args = begin(__doc__, seeds={"type": int, "default": 3}, steps=most)
    local_ray.start(num_cpus=3, log_to_driver=False)
    runs = {name: [run(name, seed, args.steps) for seed in range(args.seeds)] for name in CONFIGS}
    draw(runs, random := mean_return(without_velocities, EPISODES, 0))
    header = [f"thousand steps to {GOAL}", "return in the last 5 iterations", "sampled steps/s"]
    header += ["trained steps/s", "CPU ms a sampled step"]
    print_table(["", *header], [[name, *summary(own)] for name, own in runs.items()])
    print(f"Random play returns {random:.0f}.")


if __name__ == "__main__":
    main()
