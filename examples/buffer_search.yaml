# A grid search over buffer options: python -m examples.tune_from_yaml examples/buffer_search.yaml
run: DQN
stop:
  training_iteration: 3
config:
  env: CartPole-v1
  enable_rl_module_and_learner: false
  enable_env_runner_and_connector_v2: false
  rollout_fragment_length: 4
  train_batch_size: 64
  replay_buffer_config:
    type: rllib_mabuffers.MultiAgentPrioritizedReplayBuffer
    min_sample_size: 64
    capacity:
      grid_search: [1e3, 1e5]
    alpha:
      grid_search: [0, 0.6]
