"""MuZero on CartPole-v1, with self-play actors on Ray. Run `python -m examples.muzero`."""
