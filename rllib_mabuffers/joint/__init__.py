"""What `StepReplay` and the episode buffers share: joint samples, data sets and hindsight."""
