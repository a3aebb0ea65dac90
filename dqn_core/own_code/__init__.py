"""Keeping the user's modules the same, in code and in values, for all processes of a run."""
