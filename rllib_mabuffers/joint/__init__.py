"""Joint samples as dicts of arrays, for `StepReplay` and the episode buffers alike."""
