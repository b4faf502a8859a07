"""Checkpoints of format 1 name `ApexDQNConfig` by this module's path."""

from .apex import ApexDQNConfig

__all__ = ["ApexDQNConfig"]
