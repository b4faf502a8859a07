"""The settings that RLlib's DQN and SAC configs accept although nothing reads them.

Each table maps a setting to the sentence that says what to use instead, if anything.
"""

from typing import Any

_RETIRED = -1  # RLlib's DEPRECATED_VALUE, whose module differs between releases.


def is_retired(default: Any) -> bool:
    """Whether `default` marks a setting that RLlib keeps only so that old configs load."""
    return type(default) is int and default == _RETIRED


def _in_replay(key: str) -> str:
    return f"Use replay_buffer_config[{key!r}]."


_MODEL = "Use rl_module(model_config={...})."
_CONNECTOR = "Use env_runners(env_to_module_connector=...)."
_BATCH = "Each batch is used for one update. Use training_intensity to train more."
_STARTS = "Use training(num_steps_sampled_before_learning_starts=...)."
_TYPE = "The buffer's type decides whether replay is prioritized."

ON_EITHER_STACK = {
    "buffer_size": _in_replay("capacity"),
    "learning_starts": _STARTS,
    "min_iter_time_s": "Use min_time_s_per_iteration.",
    "optimizer": "",
    "prioritized_replay": _TYPE,
    "replay_batch_size": "Use train_batch_size.",
    "timesteps_per_iteration": "Use min_sample_timesteps_per_iteration.",
    **{
        key: _in_replay(key)
        for key in (
            "prioritized_replay_alpha",
            "prioritized_replay_beta",
            "prioritized_replay_eps",
            "replay_mode",
            "replay_sequence_length",
            "worker_side_prioritization",
        )
    },
}

ON_THE_DEFAULT_STACK = {
    "_deterministic_loss": "",
    "_fake_gpus": "",
    "_use_beta_distribution": "",
    "action_mask_key": "Name the mask 'action_mask' in the observation.",
    "before_learn_on_batch": "Use a learner connector.",
    "categorical_distribution_temperature": "",
    "clip_rewards": "Clip rewards in the env.",
    "compress_observations": "Use 'frame_stack' and 'compress' in replay_buffer_config.",
    "hiddens": "Use rl_module(model_config={'head_fcnet_hiddens': ...}).",
    "minibatch_size": _BATCH,
    "model": _MODEL,
    "noisy": "",
    "num_epochs": _BATCH,
    "num_gpus": "Use learners(num_gpus_per_learner=...).",
    "observation_filter": _CONNECTOR,
    "observation_fn": _CONNECTOR,
    "optimization": "Use actor_lr, critic_lr and alpha_lr.",
    "policy_map_capacity": "",
    "policy_model_config": _MODEL,
    "policy_states_are_swappable": "",
    "preprocessor_pref": _CONNECTOR,
    "q_model_config": _MODEL,
    "sample_collector": "",
    "shuffle_batch_per_epoch": _BATCH,
    "sigma0": "",
    "use_env_runner_state_server": "",
}

ON_THE_OLD_STACK = {
    "_env_to_module_connector": "",
    "_learner_connector": "",
    "_model_config": "Use training(model={...}).",
    "_module_to_env_connector": "",
    "actor_lr": "Use optimization_config.",
    "alpha_lr": "Use optimization_config.",
    "burn_in_len": _in_replay("replay_burn_in"),
    "critic_lr": "Use optimization_config.",
    "epsilon": "Use exploration_config.",
    "learner_config_dict": "",
    "num_gpus_per_learner": "Use resources(num_gpus=...).",
}

# Keys of `replay_buffer_config` that buffers let pass, because RLlib's configs may hold them.
IN_ANY_REPLAY_CONFIG = {
    "learning_starts": _STARTS,
    "num_steps_sampled_before_learning_starts": _STARTS,
    "prioritized_replay": _TYPE,
}
