"""RLlib buffers that are fed `SampleBatch`es: the old API stack, and Ape-X shards."""
