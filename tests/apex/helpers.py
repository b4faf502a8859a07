import time

from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

from rllib_mabuffers import ApexDQNConfig, R2D2Config


def small(runners=0, shards=1, kind=ApexDQNConfig, **replay):
    """CartPole, with small networks and short iterations."""
    return (
        kind()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=runners, rollout_fragment_length=20)
        .training(
            optimizer={"num_replay_buffer_shards": shards, "max_weight_sync_delay": 40},
            replay_buffer_config={"capacity": 10_000, **replay},
            train_batch_size=32,
            num_steps_sampled_before_learning_starts=100,
            target_network_update_freq=320,
        )
        .rl_module(model_config={"fcnet_hiddens": [8], "head_fcnet_hiddens": [8]})
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=100)
        .resources(resource_timeout_s=120)
        .debugging(seed=0, log_sys_usage=False)
    )


def recurrent(runners=0, shards=1, **replay):
    config = small(runners, shards, R2D2Config, **replay).training(burn_in_len=2)
    model = {"fcnet_hiddens": [8], "head_fcnet_hiddens": [8], "lstm_cell_size": 4, "max_seq_len": 6}
    return config.rl_module(model_config=model)


def two_agents(config):
    return config.environment(MultiAgentCartPole, env_config={"num_agents": 2}).multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}"
    )


def train_until(algorithm, condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition(result := algorithm.train()):
        assert time.monotonic() < deadline, "timed out"
    return result
