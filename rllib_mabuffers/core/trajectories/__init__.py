"""Rows linked into agents' runs, and env steps linked into episodes."""
