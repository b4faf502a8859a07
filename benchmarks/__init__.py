"""Measurements beside peers. `python -m benchmarks` lists them, from the repository's root."""

from examples import local_ray  # noqa: F401
