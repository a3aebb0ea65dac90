"""A stirred tank with an exothermic reaction of first order, cooled through its jacket."""

from math import exp


def dynamics(t, x, u, p):
    (concentration, temperature), (coolant, feed) = x, u  # mol/L and K
    reaction = 7.2e10 * exp(-8750 / temperature) * concentration  # mol/(L·min)
    heating = (5e4 * reaction + p.transfer / 100 * (coolant - temperature)) / 239  # K/min
    return [(1 - concentration - reaction) / 60, (feed - temperature + heating) / 60]
