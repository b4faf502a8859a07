"""QMIX's config: its defaults, its checks, and the modules that it builds."""

import copy
from typing import Any, Self

import gymnasium as gym
import numpy as np
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.from_config import NotProvided

from ..compat.algorithms import changes_learner_pipeline
from ..core import options
from ..episodes.request import is_synchronized
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from .collect.team_inputs import TeamInputs
from .dqn import DQNConfig
from .dqn_module import TeamMemberModule
from .mixer import MIXER, Mixer
from .model_versions import is_first_version
from .observations import STATE
from .qmix_learner import QMIXLearner
from .run_config import as_dict
from .team_settings import (
    AUTO,
    DEFAULTS,
    FIRST_VERSION,
    OF_THE_MIXER,
    TeamSettings,
    batch_episodes,
    team_reward,
    team_settings,
)
from .team_spaces import TeamSpaces

ONE_TEAM = "QMIX trains all agents as one team"
_NETWORK = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"}
_BATCH_IN_STEPS = 32
_FRAGMENT = 25
"""The steps of a round, if updates come about once an episode."""


class TeamConfig(DQNConfig):
    """All of `QMIXConfig` but the algorithm that it builds."""

    _learner, trains_one_team = QMIXLearner, True
    _shared_settings = frozenset(
        {"burn_in_len", "double_q", "gamma", "n_step", "num_atoms", "td_error_loss_fn"}
    )

    def __init__(self, algo_class: type) -> None:
        super().__init__(algo_class)
        self.__dict__.update(DEFAULTS)
        self.td_error_loss_fn, self.dueling = "mse", False
        self.grad_clip, self.target_network_update_freq = 10.0, AUTO
        self.epsilon = [(0, 1.0), (50_000, 0.05)]
        self.train_batch_size = None  # So that any number shows that the batch is in steps.
        self.replay_buffer_config |= {"replay_mode": "synchronized", "capacity": 250_000}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A config that 0.1 or 0.2 pickled lacks most of the settings."""
        self.__dict__.update(DEFAULTS | state)

    def training(
        self,
        *,
        mixer: Any = NotProvided,
        mixing_embed_dim: Any = NotProvided,
        hypernet_layers: Any = NotProvided,
        hypernet_embed: Any = NotProvided,
        td_lambda: Any = NotProvided,
        train_batch_episodes: Any = NotProvided,
        agent_ids: Any = NotProvided,
        last_actions: Any = NotProvided,
        team_reward: Any = NotProvided,
        normalize_values: Any = NotProvided,
        **kwargs: Any,
    ) -> Self:
        """As `DQNConfig`'s, and these. docs/reference/qmix.md has the details.

        Args:
            mixer: "qmix", or "vdn" for the plain sum of the agents' values.
            mixing_embed_dim: The width of QMIX's mixing network.
            hypernet_layers: The layers, 1 or 2, of the networks that make the mixer's weights.
            hypernet_embed: The width of their hidden layer.
            td_lambda: The lambda of TD(lambda) returns, or None for `n_step` returns.
            train_batch_episodes: The batch in episodes, or None for one in steps.
            agent_ids: Whether an agent's network sees which agent it is.
            last_actions: Whether it sees the agent's last action.
            team_reward: The "sum" of the agents' rewards, or the "mean" of those that act.
            normalize_values: Whether values are learnt, and states seen, at a steady scale.
        """
        given = locals()
        for name in DEFAULTS:
            if given[name] is not NotProvided:
                setattr(self, name, given[name])
        return super().training(**kwargs)

    @property
    def team(self) -> TeamSettings:
        return team_settings(self)

    @property
    def has_batch_in_steps(self) -> bool:
        return (self.train_batch_size, self._train_batch_size_per_learner) != (None, None)

    @property
    def train_batch_size_per_learner(self) -> Any:
        if not self.has_batch_in_steps:
            return max(1, _BATCH_IN_STEPS // (self.num_learners or 1))
        return super().train_batch_size_per_learner

    @train_batch_size_per_learner.setter
    def train_batch_size_per_learner(self, value: Any) -> None:
        self._train_batch_size_per_learner = value

    def get_rollout_fragment_length(self, worker_index: int = 0) -> int:
        if self.rollout_fragment_length == "auto" and batch_episodes(self):
            return _FRAGMENT
        return super().get_rollout_fragment_length(worker_index)

    @property
    def sums_rewards(self) -> bool:
        return team_reward(self) == "sum"

    def with_inputs(self, env: Any) -> Any:
        inputs = self.team.agent_ids, self.team.last_actions
        return TeamInputs(env, *inputs) if any(inputs) else env

    def validate(self) -> None:
        if not self.enable_env_runner_and_connector_v2:
            raise ValueError("QMIX runs only on RLlib's default API stack")
        super().validate()
        if MIXER in self.policies:
            raise ValueError(f"QMIX needs the name {MIXER!r} for itself, so no policy may have it")
        trained = self.policies_to_train
        if trained is not None and (callable(trained) or set(self.policies) - set(trained)):
            raise ValueError(f"{ONE_TEAM}, so leave policies_to_train unset")
        if (atoms := self.model_config["num_atoms"]) != 1:
            raise ValueError(f"QMIX mixes plain values, so num_atoms must be 1: {atoms}")
        if self.rescales_values:
            raise ValueError("QMIX has normalize_values in the place of value_rescaling")
        if changes_learner_pipeline(self):
            raise ValueError("QMIX runs no learner connector; use env_to_module_connector")
        self._validate_replay(self.replay_buffer_config)
        if self.target_network_update_freq != AUTO:
            options.integer("target_network_update_freq", self.target_network_update_freq, 0)

    def for_its_env(self) -> Any:
        if not (config := super().for_its_env()).is_multi_agent:
            raise ValueError(
                "QMIX needs an env with several agents, and for one from register_env also "
                "multi_agent(policies=..., policy_mapping_fn=...)"
            )
        return config

    def get_default_rl_module_spec(self) -> Any:
        spec = super().get_default_rl_module_spec()
        spec.module_class = TeamMemberModule
        return spec

    def get_multi_rl_module_spec(self, **kwargs: Any) -> Any:
        """As RLlib's. For the learners it adds the mixer, which needs the runners' `spaces`."""
        spec = super().get_multi_rl_module_spec(**kwargs)
        if not kwargs.get("spaces"):
            return spec
        by_module = {
            module: (own.observation_space, own.action_space)
            for module, own in spec.rl_module_specs.items()
            if module != MIXER
        }
        team = TeamSpaces(kwargs["spaces"], by_module)
        settings = self.team
        if settings.has_mixer and not kwargs.get("inference_only"):
            model = {
                "agents": len(team.agents),
                "mixing_embed_dim": settings.mixing_embed_dim,
                "hypernet_embed": settings.hypernet_embed if settings.hypernet_layers > 1 else None,
                "layer_norm": settings.normalize_values,
            }
            spec.rl_module_specs[MIXER] = RLModuleSpec(
                Mixer,
                observation_space=gym.spaces.Box(-np.inf, np.inf, (team.mixer_inputs,)),
                learner_only=True,
                model_config=model,
            )
        return spec

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        included = super()._model_config_auto_includes | {"hides_state": True}
        is_old = is_first_version(included | as_dict(self._model_config))
        return included if is_old else included | copy.deepcopy(_NETWORK)

    def _ignored_settings(self) -> dict[str, str]:
        team, unused = self.team, {}
        if team.hypernet_layers == 1:
            unused["hypernet_embed"] = "It is for hypernet_layers=2."
        if is_first_version(self.model_config):
            unused |= dict.fromkeys(
                [*FIRST_VERSION, "hypernet_embed"], "A model of 0.1 or 0.2 stays what it was."
            )
        if not team.has_mixer:
            unused |= dict.fromkeys(OF_THE_MIXER, "VDN has no mixing network.")
        if team.train_batch_episodes:
            sizes = "train_batch_size", "_train_batch_size_per_learner"
            unused |= dict.fromkeys(sizes, "The batch is train_batch_episodes.")
        return super()._ignored_settings() | unused

    @staticmethod
    def _validate_replay(given: dict[str, Any]) -> None:
        if not issubclass(given["type"], MultiAgentEpisodeReplayBuffer):
            raise ValueError(f"QMIX needs an episode buffer of this package, got {given['type']}")
        if not is_synchronized(given.setdefault("replay_mode", "synchronized")):
            raise ValueError(f"{ONE_TEAM}, so replay_mode must be 'synchronized'")
        for name in ("modules_to_store", "store_others_as", "hindsight"):
            if given.get(name) is not None:
                raise ValueError(f"{ONE_TEAM}, so leave {name} unset")
        if given.get("state_key") not in (None, STATE):
            raise ValueError(f"QMIX takes the state from the observations' member {STATE!r}")
