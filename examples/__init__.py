"""Programs that use the package. Run them from the repository root with `python -m`."""
