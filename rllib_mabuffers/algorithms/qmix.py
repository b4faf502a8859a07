"""QMIX and VDN. Checkpoints name these classes by this module's path."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, NoReturn, Self

import gymnasium as gym
import numpy as np
from ray.rllib.core import ALL_MODULES
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import metrics as names
from ray.rllib.utils.from_config import NotProvided

from ..compat.algorithms import changes_learner_pipeline
from ..compat.learners import ask_learner, initial_states, module_spaces, part_arguments
from ..core import Data, Query, backend_of, options
from ..episodes.prioritized import MultiAgentPrioritizedEpisodeReplayBuffer
from ..episodes.request import is_synchronized
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from .dqn import DQN, DQNConfig
from .dqn_module import TeamMemberModule
from .mixer import MIXER, Mixer
from .observations import MASK, STATE
from .qmix_learner import QMIXLearner
from .team_batches import TeamBatches
from .team_spaces import TeamSpaces

_ONE_TEAM = "QMIX trains all agents as one team"


class QMIXConfig(DQNConfig):
    """`DQNConfig` for a cooperative team, with a mixer of its agents' values.

    As in the paper, the loss is the squared error and the networks are not dueling by default.

    Example:
        >>> config = QMIXConfig().training(mixer="vdn", n_step=3)
        >>> config = config.multi_agent(policies={"all"}, policy_mapping_fn=lambda *_, **__: "all")
        >>> config.replay_buffer_config["replay_mode"]
        'synchronized'
    """

    _learner, trains_one_team = QMIXLearner, True
    _shared_settings = frozenset(
        {"burn_in_len", "double_q", "gamma", "n_step", "num_atoms", "td_error_loss_fn"}
    )

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class or QMIX)
        self.mixer, self.mixing_embed_dim = "qmix", 32
        self.td_error_loss_fn, self.dueling = "mse", False
        self.replay_buffer_config["replay_mode"] = "synchronized"

    def training(
        self, *, mixer: Any = NotProvided, mixing_embed_dim: Any = NotProvided, **kwargs: Any
    ) -> Self:
        """As `DQNConfig`'s, and:

        Args:
            mixer: "qmix", or "vdn" for the plain sum of the agents' values.
            mixing_embed_dim: The width of QMIX's mixing network.
        """
        if mixer is not NotProvided:
            self.mixer = mixer
        if mixing_embed_dim is not NotProvided:
            self.mixing_embed_dim = mixing_embed_dim
        return super().training(**kwargs)

    def validate(self) -> None:
        if not self.enable_env_runner_and_connector_v2:
            raise ValueError("QMIX runs only on RLlib's default API stack")
        super().validate()
        if MIXER in self.policies:
            raise ValueError(f"QMIX needs the name {MIXER!r} for itself, so no policy may have it")
        trained = self.policies_to_train
        if trained is not None and (callable(trained) or set(self.policies) - set(trained)):
            raise ValueError(f"{_ONE_TEAM}, so leave policies_to_train unset")
        if (atoms := self.model_config["num_atoms"]) != 1:
            raise ValueError(f"QMIX mixes plain values, so num_atoms must be 1: {atoms}")
        if changes_learner_pipeline(self):
            raise ValueError("QMIX runs no learner connector; use env_to_module_connector")
        self._validate_replay(self.replay_buffer_config)
        options.integer("mixing_embed_dim", self.mixing_embed_dim)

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
        if _has_mixer(self) and not kwargs.get("inference_only"):
            width = options.integer("mixing_embed_dim", self.mixing_embed_dim)
            spec.rl_module_specs[MIXER] = RLModuleSpec(
                Mixer,
                observation_space=gym.spaces.Box(-np.inf, np.inf, (team.mixer_inputs,)),
                learner_only=True,
                model_config={"agents": len(team.agents), "mixing_embed_dim": width},
            )
        return spec

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return super()._model_config_auto_includes | {"hides_state": True}

    def _ignored_settings(self) -> dict[str, str]:
        unused = {} if _has_mixer(self) else {"mixing_embed_dim": "VDN has no mixing network."}
        return super()._ignored_settings() | unused

    @staticmethod
    def _validate_replay(given: dict[str, Any]) -> None:
        if not issubclass(given["type"], MultiAgentEpisodeReplayBuffer):
            raise ValueError(f"QMIX needs an episode buffer of this package, got {given['type']}")
        if not is_synchronized(given.setdefault("replay_mode", "synchronized")):
            raise ValueError(f"{_ONE_TEAM}, so replay_mode must be 'synchronized'")
        for name in ("modules_to_store", "store_others_as", "hindsight"):
            if given.get(name) is not None:
                raise ValueError(f"{_ONE_TEAM}, so leave {name} unset")
        if given.get("state_key") not in (None, STATE):
            raise ValueError(f"QMIX takes the state from the observations' member {STATE!r}")


class QMIX(DQN):
    """QMIX (Rashid et al., 2018) and VDN (Sunehag et al., 2017), on joint samples.

    Example:
        >>> algorithm = config.environment(MyTeamEnv).build_algo()  # doctest: +SKIP
        >>> results = algorithm.train()  # doctest: +SKIP
        >>> algorithm.stop()  # doctest: +SKIP
    """

    _needed_members = (MASK, STATE)

    @classmethod
    def get_default_config(cls) -> QMIXConfig:
        return QMIXConfig()

    def _prepare(self) -> None:
        by_module = ask_learner(self.learner_group, module_spaces)
        by_module.pop(MIXER, None)
        self._team = TeamSpaces(self.env_runner_group.get_spaces(), by_module)
        if self._team.flatten_state:
            self.local_replay_buffer = self._build_replay(self.config, state_key=STATE)
        super()._prepare()
        states = ask_learner(self.learner_group, initial_states)
        if states and (states.keys() != set(self.config.policies) or self.config.n_step != 1):
            raise ValueError("if one module is recurrent, QMIX needs all to be, and n_step=1")
        self._batches = TeamBatches(self._team, states, _has_mixer(self.config))

    def add_module(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"{_ONE_TEAM}, whose modules cannot be added or removed")

    remove_module = add_module

    def _trained_modules(self) -> list[Hashable]:
        return list(self.config.policies)

    def _warn_of_missing(self, saved: Iterable[Hashable]) -> bool:
        restored = MIXER if _has_mixer(self.config) else None
        return super()._warn_of_missing(module for module in saved if module != restored)

    def _learn(self, modules: list[Hashable]) -> None:
        buffer, learners = self.local_replay_buffer, max(1, self.config.num_learners or 1)
        with self._timed(names.REPLAY_BUFFER_SAMPLE_TIMER):
            each = self._entries_per_learner()
            if (sample := self._sample(each * learners)) is None:
                return
            make = functools.partial(self._batches.make, sample, self.config.gamma)
            parts = [make(slice(n * each, (n + 1) * each)) for n in range(learners)]
        errors = self._update_learners(part_arguments(self.learner_group, parts), self._timesteps())
        if isinstance(buffer, MultiAgentPrioritizedEpisodeReplayBuffer):
            with self._timed(names.REPLAY_BUFFER_UPDATE_PRIOS_TIMER):
                by_step = errors[ALL_MODULES]
                if self._batches.is_recurrent:
                    buffer.update_priorities(sample["batch_indexes"], by_step)
                else:  # An n-step return has a loss at its first step alone.
                    buffer.update_priorities({modules[0]: (sample["batch_indexes"], by_step)})

    def _entries_per_learner(self) -> int:
        return int(-(-self.config.train_batch_size_per_learner // max(1, self._max_seq_len)))

    @property
    def _max_seq_len(self) -> int:
        return max(own.length for own in self._draws.values())

    def _sample(self, count: int) -> Data | None:
        """`count` joint sequences, with a team for each module. None if there are none yet."""
        buffer, config = self.local_replay_buffer, self.config
        backend, query, burn_in = backend_of(buffer), Query(placement="even"), 0
        if not self._batches.is_recurrent:
            # The team's return covers the agents that join within it, unlike `sample_joint`'s.
            low, high = np.broadcast_to(config.n_step, 2)
            length, query = int(backend.rng.integers(low, high + 1)), Query(placement="start")
        elif burn_in := config.burn_in_len:
            length = self._max_seq_len - burn_in
        elif backend.has_whole_episode():
            length = None
        else:
            return None
        with backend.for_learner(query):
            agents, beta = self._agents_by_module(), self._beta()
            sample: Data = buffer.sample_sequences(count, length, burn_in, agents=agents, beta=beta)
        return sample

    def _agents_by_module(self) -> dict[Hashable, list[Hashable]]:
        """The agents whose steps are held, by their modules."""
        held = backend_of(self.local_replay_buffer).modules_of_agents()
        if strangers := held.keys() - set(self._team.agents):
            raise ValueError(f"the agents {strangers} are not among the env's possible_agents")
        agents: dict[Hashable, list[Hashable]] = {}
        for agent in self._team.agents:
            if len(modules := held.get(agent, [])) > 1:
                raise ValueError(
                    f"QMIX needs each agent to keep one module, but {agent!r} has had {modules}"
                )
            for module in modules:
                agents.setdefault(module, []).append(agent)
        return agents


def _has_mixer(config: QMIXConfig) -> bool:
    return options.choice("mixer", config.mixer, ("qmix", "vdn")) == "qmix"
