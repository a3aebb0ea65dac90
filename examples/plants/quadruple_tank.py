"""Johansson's four tanks (2000), with valves that send most of each pump's flow to the upper tank on the other side."""

from math import sqrt

GRAVITY = 981  # cm/s²
AREAS = (28, 32, 28, 32)  # cm²
OUTLETS = (0.071, 0.057, 0.071, 0.057)  # cm²


def dynamics(t, levels, u, p):
    pump1, pump2, leak = p.k1 * u[0], p.k2 * u[1], u[2]  # cm³/s
    out = [outlet * sqrt(2 * GRAVITY * max(level, 0)) for outlet, level in zip(OUTLETS, levels, strict=True)]
    into = [p.valve1 * pump1 + out[2] - leak, p.valve2 * pump2 + out[3], (1 - p.valve2) * pump2, (1 - p.valve1) * pump1]
    return [(into[tank] - out[tank]) / AREAS[tank] for tank in range(4)]
