"""The water tank of MATLAB's reinforcement learning examples."""

from math import sqrt


def dynamics(t, x, u, p):
    return [(5 * u[0] - 2 * sqrt(max(x[0], 0))) / 20]
