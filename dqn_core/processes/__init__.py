"""A run's child processes: starting them, talking to them, and stopping."""
