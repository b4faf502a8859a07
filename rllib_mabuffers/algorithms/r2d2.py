"""`R2D2`: recurrent experience replay in distributed learning (Kapturowski et al., 2019)."""

from typing import Any

from .apex import ApexDQN, ApexDQNConfig

_LENGTH, _BURN_IN, _SEQUENCES = 120, 40, 64
_BATCH = _SEQUENCES * (_LENGTH - _BURN_IN)


class R2D2Config(ApexDQNConfig):
    """Ape-X with recurrent modules, episodes in its shards, and the paper's settings.

    Example:
        >>> config = R2D2Config().environment("CartPole-v1").training(burn_in_len=10)
        >>> config = config.rl_module(model_config={"lstm_cell_size": 64, "max_seq_len": 30})
        >>> config.model_config["use_lstm"], config.n_step, config.value_rescaling
        (True, 5, True)
    """

    def __init__(self, algo_class: Any = None) -> None:
        super().__init__(algo_class or R2D2)
        self.replay_buffer_config |= {
            "type": "MultiAgentPrioritizedEpisodeReplayBuffer",
            "capacity": 1_000_000,  # The paper has four times that, but here each step has a state.
            "prioritized_replay_alpha": 0.9,
            "prioritized_replay_beta": 0.6,
        }
        self.burn_in_len, self.n_step, self.gamma = _BURN_IN, 5, 0.997
        self.value_rescaling, self.td_error_loss_fn = True, "mse"
        self.lr, self.adam_epsilon = 1e-4, 1e-3
        self.train_batch_size, self.target_network_update_freq = _BATCH, 2500 * _BATCH
        self.rollout_fragment_length = 40

    def _check_settings(self) -> None:
        super()._check_settings()
        for name in ("lstm_use_prev_action", "lstm_use_prev_reward"):
            if self._rl_module_spec is None and self.model_config.get(name):
                self._warn_of_ignored(name, "Put the action or reward into the observation.")

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return super()._model_config_auto_includes | {"use_lstm": True, "max_seq_len": _LENGTH}


class R2D2(ApexDQN):
    """Ape-X on sequences, each of which starts from the state that its runner had there.

    Example:
        >>> algorithm = R2D2Config().environment("CartPole-v1").build_algo()  # doctest: +SKIP
        >>> results = algorithm.train()  # doctest: +SKIP
        >>> algorithm.stop()  # doctest: +SKIP
    """

    @classmethod
    def get_default_config(cls) -> R2D2Config:
        return R2D2Config()

    def _lacks_recurrent_module(self) -> None:
        raise ValueError(
            "no module is recurrent. A DefaultModelConfig replaces R2D2's use_lstm and "
            "max_seq_len, so give it both, or give a dict. To do without memory, set burn_in_len=0"
        )
