"""Copying runs to MLflow, from a process of its own."""
