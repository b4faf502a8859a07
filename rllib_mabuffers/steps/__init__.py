"""`StepReplay`, for plain training loops. It needs neither Ray nor torch."""
