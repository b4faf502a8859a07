"""RLlib buffers that are fed episodes: the default API stack."""
