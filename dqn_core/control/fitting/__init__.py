"""Fitting the parameters of a plant's model to a log."""
