"""What the benchmarks share: their plumbing, their peers and their settings."""
