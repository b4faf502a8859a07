"""The same trainings under our configs, Stable-Baselines3 and RLlib.

All have the same networks, batch, learning rate and update ratio. Ours and RLlib's keep their
defaults of prioritized replay and double Q-learning, which Stable-Baselines3 does not have.
"""

from examples import demo

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ale_py
import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from ray import tune
from ray.rllib.algorithms import dqn, sac
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule

import rllib_mabuffers

SB3 = "Stable-Baselines3"
BATCH, LR, WARM_UP, EXPLORING = 64, 1e-3, 1000, 10_000
ROUNDS, SECONDS = 7, 1.2
TARGET_PERIOD = 400
"""In steps of each env, so every 100 updates."""
LAYERS = [64, 64]
MLP = {"fcnet_hiddens": LAYERS, "fcnet_activation": "relu", "head_fcnet_hiddens": []}
CNN = {
    "conv_filters": [[32, 8, 4], [64, 4, 2], [64, 3, 2]],
    "head_fcnet_hiddens": [512],
    "head_fcnet_activation": "relu",
}


class RLlibTrainer:
    """An algorithm of RLlib's or of ours, whose `train` makes an iteration of `steps` env steps."""

    def __init__(self, config: Any, seed: int, steps: int) -> None:
        if type(config).__module__.startswith("ray.") and config.num_envs_per_env_runner == 1:
            steps //= 5  # That is still about a second.
        config.reporting(min_sample_timesteps_per_iteration=steps, min_time_s_per_iteration=0)
        self.algo, self.steps = config.debugging(seed=seed, log_sys_usage=False).build_algo(), 0

    def train(self) -> None:
        self.steps = int(self.algo.train()["num_env_steps_sampled_lifetime"])

    def trained_weights(self) -> int:
        """Of one module."""
        (module, *_) = self.algo.learner_group._learner.module.values()  # noqa: SLF001
        return sum(own.numel() for own in module.parameters() if own.requires_grad)

    @torch.no_grad()
    def greedy(self, observations: np.ndarray) -> np.ndarray:
        module = self.algo.get_module()
        out = module.forward_inference({"obs": torch.as_tensor(observations)})
        if "actions" in out:
            return out["actions"].numpy()
        return out["action_dist_inputs"].chunk(2, -1)[0].tanh().numpy() * module.action_space.high

    def stop(self) -> None:
        self.algo.stop()


class SB3Trainer:
    def __init__(self, model: Any, steps: int) -> None:
        self.model, self._iteration = model, steps

    @property
    def steps(self) -> int:
        return self.model.num_timesteps

    def train(self) -> None:
        if isinstance(self.model, sb3.DQN):  # Its schedule would start again with every call.
            share = min(1.0, EXPLORING / (self.steps + self._iteration))
            last = 1 - 0.95 * min(1.0, (self.steps + self._iteration) / EXPLORING)
            self.model.exploration_schedule = LinearSchedule(1.0, last, share)
        self.model.learn(self._iteration, reset_num_timesteps=False, log_interval=None)

    def trained_weights(self) -> int:
        weights = self.model.policy.named_parameters()
        return sum(own.numel() for name, own in weights if "_target" not in name)

    def greedy(self, observations: np.ndarray) -> np.ndarray:
        return self.model.predict(observations, deterministic=True)[0]

    def stop(self) -> None:
        self.model.env.close()


class Case(NamedTuple):
    title: str
    trainers: dict[str, Callable[[int], Any]]
    """Each makes a trainer from a seed."""


def speeds(case: Case) -> dict[str, float]:
    """The median of some rounds, in each of which every trainer has a turn, after its warm-up."""
    trainers = {name: make(0) for name, make in case.trainers.items()}
    if len(set((sizes := {n: own.trained_weights() for n, own in trainers.items()}).values())) > 1:
        raise RuntimeError(f"the networks of {case.title} differ in size: {sizes}")
    rates: dict[str, list[float]] = {name: [] for name in trainers}
    for trainer in trainers.values():
        while trainer.steps <= WARM_UP:
            trainer.train()
    for _ in range(ROUNDS):
        for name, trainer in trainers.items():
            first, start = trainer.steps, time.process_time()
            while (elapsed := time.process_time() - start) < SECONDS:
                trainer.train()
            rates[name].append((trainer.steps - first) / elapsed)
    for trainer in trainers.values():
        trainer.stop()
    return {name: statistics.median(own) for name, own in rates.items()}


def rllib_dqn(config: Any, env: Any, envs: int, model: dict[str, Any], capacity: int) -> Any:
    return (
        config.environment(env)
        .env_runners(num_envs_per_env_runner=envs, rollout_fragment_length=4)
        .rl_module(model_config=model)
        .training(
            dueling=False,
            lr=LR,
            train_batch_size_per_learner=BATCH,
            num_steps_sampled_before_learning_starts=WARM_UP,
            epsilon=[(0, 1.0), (EXPLORING, 0.05)],
            target_network_update_freq=TARGET_PERIOD * envs,
            replay_buffer_config={"capacity": capacity},
        )
    )


def sb3_dqn(env: Any, envs: int, seed: int, capacity: int, **policy: Any) -> Any:
    return sb3.DQN(
        "MlpPolicy",
        make_vec_env(env, envs, seed),
        learning_rate=LR,
        buffer_size=capacity,
        learning_starts=WARM_UP,
        batch_size=BATCH,
        train_freq=4,
        target_update_interval=TARGET_PERIOD * envs,
        max_grad_norm=40,
        policy_kwargs=policy,
        seed=seed,
        device="cpu",
    )


def cartpole(envs: int, *, is_plain: bool = False) -> Case:
    """With `is_plain`, all run Stable-Baselines3's algorithm, and report every 250 updates."""
    steps = 1000 * envs if is_plain else 1000 + -1000 % (4 * envs)

    def under(kind: type, seed: int) -> RLlibTrainer:
        config = rllib_dqn(kind(), "CartPole-v1", envs, MLP, 50_000)
        if is_plain:
            uniform = {"type": "EpisodeReplayBuffer", "capacity": 50_000}
            config.replay_buffer_config = {}
            config.training(double_q=False, replay_buffer_config=uniform)
        return RLlibTrainer(config, seed, steps)

    def peer(seed: int) -> SB3Trainer:
        return SB3Trainer(sb3_dqn("CartPole-v1", envs, seed, 50_000, net_arch=LAYERS), steps)

    title = f"DQN on CartPole, {envs} env{'s' * (envs > 1)}"
    trainers = {"ours": functools.partial(under, rllib_mabuffers.DQNConfig), SB3: peer}
    if is_plain:
        return Case(f"{title}, plain", trainers)
    return Case(title, trainers | {"RLlib": functools.partial(under, dqn.DQNConfig)})


class JoinedInput(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        first, second = torch.nn.Linear(width, LAYERS[0]), torch.nn.Linear(*LAYERS)
        self.layers = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU())

    def forward(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"encoder_out": self.layers(torch.cat([batch["obs"], batch["actions"]], -1))}


class PlainCritics(SACCatalog):
    """Two layers on the observation and action together. RLlib's critics have two for each."""

    def build_qf_encoder(self, framework: str) -> torch.nn.Module:
        return JoinedInput(self.observation_space.shape[0] + self.action_space.shape[0])


def pendulum() -> Case:
    def under(kind: type, seed: int) -> RLlibTrainer:
        config = (
            kind()
            .environment("Pendulum-v1")
            .rl_module(rl_module_spec=RLModuleSpec(catalog_class=PlainCritics), model_config=MLP)
            .training(
                actor_lr=LR,
                critic_lr=LR,
                alpha_lr=LR,
                train_batch_size_per_learner=BATCH,
                num_steps_sampled_before_learning_starts=WARM_UP,
                replay_buffer_config={"capacity": 50_000},
            )
        )
        return RLlibTrainer(config, seed, 200)

    def peer(seed: int) -> SB3Trainer:
        model = sb3.SAC(
            "MlpPolicy",
            "Pendulum-v1",
            learning_rate=LR,
            buffer_size=50_000,
            learning_starts=WARM_UP,
            batch_size=BATCH,
            policy_kwargs={"net_arch": LAYERS},
            seed=seed,
            device="cpu",
        )
        return SB3Trainer(model, 200)

    ours, theirs = (functools.partial(under, k) for k in (rllib_mabuffers.SACConfig, sac.SACConfig))
    return Case("SAC on Pendulum", {"ours": ours, SB3: peer, "RLlib": theirs})


def three_policies() -> Case:
    def under(setup: str, seed: int) -> RLlibTrainer:
        config = demo.cartpoles(setup, 3)
        return RLlibTrainer(rllib_dqn(config, config.env, 1, MLP, 50_000), seed, 1000)

    ours, theirs = (functools.partial(under, setup) for setup in ("our DQNConfig", "RLlib"))
    return Case("DQN with 3 policies", {"ours": ours, "RLlib": theirs})


def stacked_pong(_: Any = None) -> gym.Env:
    gym.register_envs(ale_py)
    return wrap_atari_for_new_api_stack(gym.make("ALE/Pong-v5", frameskip=1), framestack=4)


def pong() -> Case:
    def config_of(kind: type) -> Any:
        tune.register_env("pong", stacked_pong)
        return rllib_dqn(kind(), "pong", 1, CNN, 5000)

    class SameConvolutions(BaseFeaturesExtractor):
        def __init__(self, space: gym.Space) -> None:
            module = config_of(dqn.DQNConfig).get_rl_module_spec(env=stacked_pong()).build()
            super().__init__(space, module.catalog.latent_dims[0])
            self.encoder = module.encoder

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            return self.encoder({"obs": observations})["encoder_out"]

    def peer(seed: int) -> SB3Trainer:
        policy = {"net_arch": [512], "features_extractor_class": SameConvolutions}
        return SB3Trainer(sb3_dqn(stacked_pong, 1, seed, 5000, **policy), 200)

    def under(kind: type, seed: int) -> RLlibTrainer:
        return RLlibTrainer(config_of(kind), seed, 200)

    ours, theirs = (functools.partial(under, k) for k in (rllib_mabuffers.DQNConfig, dqn.DQNConfig))
    return Case("DQN on Pong", {"ours": ours, SB3: peer, "RLlib": theirs})


CASES = {
    "cartpole": cartpole(1),
    "cartpole16": cartpole(16),
    "cartpole16plain": cartpole(16, is_plain=True),
    "pendulum": pendulum(),
    "policies": three_policies(),
    "pong": pong(),
}
