"""Ape-X's settings: their defaults and their checks."""

from typing import Any

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.from_config import NotProvided

from ..batches.prioritized import MultiAgentPrioritizedReplayBuffer
from ..compat.algorithms import changes_learner_pipeline
from ..compat.modules import StoredModules
from ..core import backend_of, options
from ..episodes.prioritized import MultiAgentPrioritizedEpisodeReplayBuffer
from ..episodes.uniform import MultiAgentEpisodeReplayBuffer
from ..shards.replay import shard_class
from .apex_networks import ApexLearner, ApexModule
from .apex_runner import ApexMultiAgentRunner, ApexRunner, ApexSingleAgentRunner
from .dqn_settings import LossSettings
from .draws import SET_BY_THE_LEARNER

NO_CONNECTORS = (
    "the shards give finished batches, so no learner connector runs. Prepare observations in "
    "the env, or in an env-to-module connector that writes them back to the episode"
)
_OPTIMIZER = {"num_replay_buffer_shards": 4, "max_weight_sync_delay": 400}
_REPLAY = {
    "type": "MultiAgentPrioritizedReplayBuffer",
    "capacity": 2_000_000,
    "prioritized_replay_alpha": 0.6,
    "prioritized_replay_beta": 0.4,
    "prioritized_replay_eps": 1e-6,
    "worker_side_prioritization": True,
    "no_local_replay_buffer": True,
    "replay_buffer_shards_colocated_with_driver": True,
}


class ApexSettings(LossSettings, DQNConfig):
    """All of `ApexDQNConfig` but the algorithm that it builds."""

    _learner, _runners = ApexLearner, (ApexSingleAgentRunner, ApexMultiAgentRunner)
    _shared_settings = frozenset({"burn_in_len", "epsilon"})

    def __init__(self, algo_class: Any) -> None:
        super().__init__(algo_class=algo_class)
        self.optimizer: dict[str, Any] = dict(_OPTIMIZER)
        self.replay_buffer_config: dict[str, Any] = dict(_REPLAY)
        self.n_step: Any = 3
        self.train_batch_size = 512
        self.rollout_fragment_length = 50
        self.training_intensity = 1
        self.target_network_update_freq = 500_000
        self.num_steps_sampled_before_learning_starts = 50_000
        self.num_env_runners = 2
        self.min_time_s_per_iteration = 1
        self.normalize_actions = False  # It costs time, and does nothing to discrete actions.
        self.env_runner_health_probe_timeout_s = 0.5  # Learning pauses for this long.
        self.resource_timeout_s = 15.0

    def training(self, *, replay_buffer_config: Any = NotProvided, **kwargs: Any) -> Any:
        """As DQN's. Keys that `replay_buffer_config` leaves out keep their values."""
        super().training(**kwargs)
        if replay_buffer_config is not NotProvided:
            kept = dict(self.replay_buffer_config)
            for short in ("alpha", "beta", "eps"):
                spellings = {short, f"prioritized_replay_{short}"}
                if spellings & replay_buffer_config.keys():
                    kept = {key: value for key, value in kept.items() if key not in spellings}
            self.replay_buffer_config = kept | dict(replay_buffer_config)
        return self

    def resources(self, *, resource_timeout_s: Any = NotProvided, **kwargs: Any) -> Any:
        """As RLlib's, and how long to wait for the cluster to have room before giving up."""
        super().resources(**kwargs)
        if resource_timeout_s is not NotProvided:
            self.resource_timeout_s = options.number("resource_timeout_s", resource_timeout_s)
        return self

    @property
    def num_shards(self) -> int:
        """The number of replay actors."""
        return self._optimizer_option("num_replay_buffer_shards")

    @property
    def max_weight_sync_delay(self) -> int:
        """The steps after which a runner gets new weights."""
        return self._optimizer_option("max_weight_sync_delay")

    @property
    def prioritizes_on_runners(self) -> bool:
        """Whether new steps get the runners' TD errors as priorities."""
        return replay_flag(self, "worker_side_prioritization") and self._is_prioritized()

    @property
    def holds_episodes(self) -> bool:
        """Whether the shards hold episodes, and not transitions that the runners have made."""
        return issubclass(self._buffer_class(), MultiAgentEpisodeReplayBuffer)

    def shard_config(self) -> dict[str, Any]:
        """`replay_buffer_config`, less what the runners apply, and defaults that do not fit it."""
        left_out, defaults = set(StoredModules._fields), self._defaults().replay_buffer_config
        given = self.replay_buffer_config
        if not self._is_prioritized():
            left_out |= {
                k for k in defaults if "prioritized_replay" in k and given.get(k) == defaults[k]
            }
        return {key: value for key, value in given.items() if key not in left_out}

    def validate(self) -> None:
        if not (self.enable_rl_module_and_learner and self.enable_env_runner_and_connector_v2):
            raise ValueError("Ape-X runs on RLlib's default API stack; leave api_stack() alone")
        self._check_settings()
        self._validate_replay()
        if not issubclass(self.env_runner_cls, ApexRunner):
            raise ValueError("env_runner_cls must extend one of RLlib's two env runners")
        options.integer("n_step", self.n_step)
        self._optimizer_option("max_weight_sync_delay")
        if changes_learner_pipeline(self):
            raise ValueError(NO_CONNECTORS)
        given = self.replay_buffer_config["type"]
        try:  # RLlib's DQN accepts any name, but of classes only its episode buffers.
            self.replay_buffer_config["type"] = str(given)
            super().validate()
        finally:
            self.replay_buffer_config["type"] = given

    def get_default_rl_module_spec(self) -> Any:
        super().get_default_rl_module_spec()  # Refuses other frameworks than torch.
        return RLModuleSpec(module_class=ApexModule, model_config=self.model_config)

    def _check_settings(self) -> None:
        super()._check_settings()
        # Ray 2.8's configs have `debug`, which is off.
        given = [key for key, value in self.optimizer.items() if key != "debug" or value]
        options.warn_of_unknown("Ape-X's optimizer", given, _OPTIMIZER)
        own_epsilon = self._is_changed("epsilon") or self.model_config["epsilon"] != self.epsilon
        if own_epsilon and not self.in_evaluation and not self._explores_in_evaluation():
            self._warn_of_ignored("epsilon", "Each runner explores at a fixed rate of its own.")

    def _explores_in_evaluation(self) -> bool:
        return bool((self.evaluation_config or {}).get("explore", self.explore))

    def _ignored_settings(self) -> dict[str, str]:
        ignored = super()._ignored_settings() | {
            "sample_timeout_s": "Ape-X never waits for a runner's sample.",
        }
        if vars(self)["env_runner_cls"] in (None, *self._runners):
            ignored["output"] = "Ape-X's runners do not record episodes."
        for name in ("clip_rewards", "optimizer"):
            del ignored[name]
        return ignored

    def _ignored_replay_settings(self) -> dict[str, str]:
        ignored = super()._ignored_replay_settings()
        if self.holds_episodes:
            ignored |= SET_BY_THE_LEARNER
        if not replay_flag(self, "no_local_replay_buffer"):
            ignored["no_local_replay_buffer"] = "The shards hold all steps."
        return ignored

    def _optimizer_option(self, name: str) -> int:
        return options.integer(name, self.optimizer.get(name, _OPTIMIZER[name]))

    def _buffer_class(self) -> Any:
        return shard_class(self.replay_buffer_config.setdefault("type", _REPLAY["type"]))

    def _is_prioritized(self) -> bool:
        kinds = MultiAgentPrioritizedReplayBuffer, MultiAgentPrioritizedEpisodeReplayBuffer
        return issubclass(self._buffer_class(), kinds)

    def _validate_replay(self) -> None:
        StoredModules.parse(self.replay_buffer_config)
        if self.holds_episodes:  # `ShardedReplay` checks the options of those.
            return
        given = self.shard_config() | {"num_shards": self.num_shards, "seed": 0}
        settings = backend_of(self._buffer_class()(**given)).settings
        unit = (settings.replay_mode, settings.storage_unit, settings.replay_sequence_length)
        if unit != ("independent", "timesteps", 1):
            raise ValueError(
                "Ape-X replays single transitions: replay_buffer_config needs replay_mode "
                f"'independent', storage_unit 'timesteps' and replay_sequence_length 1, got {unit}"
            )


def replay_flag(config: ApexSettings, name: str) -> bool:
    return options.flag(name, config.replay_buffer_config.get(name, _REPLAY[name]))
