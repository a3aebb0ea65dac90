"""Simulators that are built from a plant's model."""
