"""Measurements beside peers. Run them from the repository root with `python -m`."""
