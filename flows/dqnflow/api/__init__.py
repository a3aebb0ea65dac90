"""The Python API: a function for each command, which the command calls. Heavy imports wait until a function runs."""
