"""Loaded before any test or doctest imports Ray."""

import examples.local_ray  # noqa: F401
