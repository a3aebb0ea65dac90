"""The equations and the reward of Gymnasium's Pendulum-v1, without its limit on the speed."""

from math import cos, pi, sin


def dynamics(t, x, u, p):
    angle, turning = x
    return [turning, 15 * sin(angle) + 3 * u[0]]


def output(t, x, u, p):
    angle, turning = x
    return [cos(angle), sin(angle), turning]


def reward(signals, p):
    from_upright = (signals.angle + pi) % (2 * pi) - pi
    return -(from_upright**2 + 0.1 * signals.turning**2 + 0.001 * signals.torque**2)
