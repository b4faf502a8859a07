"""A small trained algorithm of every kind, whose checkpoints are kept as fixtures.

`python -m tests.saving.checkpoints` writes those that the current format version lacks. The
checkpoints name the mappings and the envs by their module paths, so those must stay where they are.
"""

from examples import local_ray

import json
import shutil
import tempfile

from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_mabuffers import ApexDQNConfig, DQNConfig, R2D2Config, SACConfig
from rllib_mabuffers.core.snapshot import FORMAT_VERSION

from ..algorithms.helpers import Strict, Turns, brief, old_stack, trained
from ..algorithms.teams import squad
from .specimens import FIXTURES, as_plain


def policy_of(agent, *_, **__):
    return f"p{agent}"


def later_policy_of(agent, *_, **__):
    return f"p{2 * agent}"


def replace_second_player(algorithm):
    spec = RLModuleSpec.from_module(algorithm.get_module("p1"))
    algorithm.add_module("p2", spec, new_agent_to_module_mapping_fn=later_policy_of)
    algorithm.remove_module("p1")
    algorithm.train()


def tiny(config, env):
    config = brief(config, env, capacity=200).training(store_buffer_in_checkpoints=True)
    if env is Turns:
        config.multi_agent(policies={"p0", "p1"}, policy_mapping_fn=policy_of)
    if config.enable_rl_module_and_learner:
        names = ("fcnet_hiddens", "head_fcnet_hiddens", "fusionnet_hiddens")
        return config.rl_module(model_config={name: [4] for name in names})
    layers = {"fcnet_hiddens": [4]}
    if isinstance(config, SACConfig):
        return config.training(q_model_config=layers, policy_model_config=layers)
    return config.training(model=layers, hiddens=[4])


CONFIGS = {
    "dqn": lambda: tiny(DQNConfig(), Turns),
    "dqn_masks": lambda: tiny(DQNConfig(), Strict),
    "dqn_c51": lambda: tiny(DQNConfig(), "CartPole-v1").training(num_atoms=5),
    "dqn_league": lambda: tiny(DQNConfig(), Turns),
    "dqn_old_stack": lambda: tiny(old_stack(DQNConfig()), "CartPole-v1"),
    "sac": lambda: tiny(SACConfig(), "Pendulum-v1"),
    "sac_bounds": lambda: tiny(SACConfig(), "Pendulum-v1").environment(normalize_actions=False),
    "sac_old_stack": lambda: tiny(old_stack(SACConfig()), "Pendulum-v1"),
    "qmix": lambda: squad(store_buffer_in_checkpoints=True, mixing_embed_dim=2),
    "apex": lambda: (
        tiny(ApexDQNConfig(), Turns)
        .env_runners(num_env_runners=0, rollout_fragment_length=10)
        .training(optimizer={"num_replay_buffer_shards": 1})
    ),
    "r2d2": lambda: (
        tiny(R2D2Config(), Turns)
        .env_runners(num_env_runners=0, rollout_fragment_length=10)
        .rl_module(model_config={"fcnet_hiddens": [4], "lstm_cell_size": 2, "max_seq_len": 3})
        .training(optimizer={"num_replay_buffer_shards": 1}, burn_in_len=1)
    ),
}


def summary(algorithm):
    """What a restored algorithm must still have: its weights, and its buffer's contents."""
    if algorithm.config.enable_rl_module_and_learner:
        weights = algorithm.learner_group.get_weights()
    else:
        weights = algorithm.get_weights()
    stats = algorithm.local_replay_buffer.stats(debug=True)
    stats = stats.get("shard_0", stats)
    held = ("added_count", "num_entries", "priority_mean")
    return as_plain(
        {
            "weights": {m: {k: v.sum() for k, v in own.items()} for m, own in weights.items()},
            "buffer": {k: [stats[k][n] for n in held] for k in stats if k.startswith("policy_")},
        }
    )


def write_fixtures():
    directory = FIXTURES / f"v{FORMAT_VERSION}" / "checkpoints"
    directory.mkdir(exist_ok=True)
    local_ray.start(num_cpus=4)
    for name, config in CONFIGS.items():
        if not (directory / f"{name}.zip").exists():
            with trained(config(), 2) as (algorithm, _), tempfile.TemporaryDirectory() as scratch:
                if name.endswith("league"):
                    replace_second_player(algorithm)
                algorithm.save(scratch)
                shutil.make_archive(directory / name, "zip", scratch)
                (directory / f"{name}.json").write_text(json.dumps(summary(algorithm)))


if __name__ == "__main__":
    from tests.saving import checkpoints  # So that pickles name this module, not `__main__`.

    checkpoints.write_fixtures()
