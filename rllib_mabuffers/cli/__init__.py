"""The `rllib-mabuffers` command."""

from .commands import main

__all__ = ["main"]
