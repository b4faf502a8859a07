"""Loaded before any test or doctest imports Ray or torch."""

import examples.local_ray  # noqa: F401

import os

# The networks are tiny, and idle torch threads would spin on the other test process's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
