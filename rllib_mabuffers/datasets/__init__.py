"""Reads and writes offline data. Files are read through their formats' own libraries."""
