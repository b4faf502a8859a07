"""Samples in which all agents' rows of an env step lie side by side."""
