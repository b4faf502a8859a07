"""What both RLlib fronts share: its option names, and workarounds for its quirks. Private."""
