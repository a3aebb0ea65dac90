"""Preprocessing, encoders, layers and heads: what the algorithms' networks are made of."""
