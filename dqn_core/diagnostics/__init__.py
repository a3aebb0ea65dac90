"""Looking inside a simulator, a network or a run. Collecting diagnostics does not change the weights."""
