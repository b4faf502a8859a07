"""The snapshot file: a zip archive of a JSON manifest and NumPy arrays."""
