"""A run in training: its phases, checkpoints and warm starts."""
