import itertools

import pytest

from dqn_core.datasets.units import is_same_unit, seconds_in, unit_in_name

SPELLINGS = [
    ["rad/s", "rad/sec", "Rad / S", "rad·s⁻¹", "rad s^-1", "rad*s**-1", "radians per second", "rad.s-1"],
    ["rpm", "RPM", "rev/min", "r/min", "1/min", "min⁻¹", "U/min", "revs/min"],
    ["deg/s", "°/s", "degrees/sec"],
    ["°C", "degC", "deg C", "℃", "C", "Celsius", "ºC", "degrees Celsius", "deg_C"],
    ["°F", "degF"],
    ["K", "kelvin"],
    ["V", "v", "Volts", "volt"],
    ["mV", "millivolts", "mv"],
    ["MV"],
    ["A", "amps", "Ampere"],
    ["mA", "milliamps", "ma"],
    ["µA", "μA", "uA"],
    ["N·m", "Nm", "N m", "N-m", "N*m", "N.m", "newton metres"],
    ["nm"],
    ["m/s²", "m/s^2", "m/s/s", "m s-2", "m/s2"],
    ["m/s", "m s-1", "meters per second"],
    ["ms", "msec", "milliseconds"],
    ["W/(m²·K)", "W/m2K", "W/m^2/K"],
    ["Ω", "ohm", "Ohms"],
    ["%", "percent"],
    ["l/min", "L/min", "LPM", "litres/min"],
    ["1"],
    ["0.1 V"],
    ["furlong", "Furlong"],
]


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda spellings: spellings[0])
def test_spellings_of_one_unit_are_the_same(spellings):
    assert [other for other in spellings if not is_same_unit(other, spellings[0])] == []


def test_no_two_units_are_the_same():
    assert [(a[0], b[0]) for a, b in itertools.combinations(SPELLINGS, 2) if is_same_unit(a[0], b[0])] == []


def test_units_of_time_have_their_length():
    lengths = {"s": 1, "Seconds": 1, "ms": 1e-3, "µs": 1e-6, "mins": 60, "hrs": 3600, "m/s": None, "1/s": None}
    assert {unit: seconds_in(unit) for unit in lengths} == lengths


def test_a_name_may_end_in_a_unit():
    units = {"speed [rpm]": "rpm", "speed(rad/s)": "rad/s", "h [W/(m K)]": "W/(m K)", "speed_rpm": "rpm", "t_ms": "ms"}
    units |= {"T/K": "K", "oil_temp_F": "F", "T_F": None, "rad/s": None}
    units |= dict.fromkeys(["obs[2]", "speed (measured)", "flow [-]", "pump_A", "level_min", "speed_rad_sec", "rpm"])
    assert {name: unit_in_name(name) for name in units} == units
