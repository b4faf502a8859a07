"""From envs to episode chunks. `collector.py` has the loop, and `runner.py` says when it runs."""
