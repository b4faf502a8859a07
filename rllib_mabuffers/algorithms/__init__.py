"""DQN, SAC and Ape-X, built on this package's buffers."""
