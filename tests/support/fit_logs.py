"""Logs of a lag with dead time, worked out in closed form, and plants to fit to them."""

import numpy as np

from dqn_core.control.fitting.fit import fit_parameters, open_log, plant_to_fit
from dqn_core.spec.fit import FitArguments
from tests.support.plant_models import plant_spec

HEATER = {
    "transfer_function": {"num": "gain", "den": ["lag", 1], "delay": "dead"},
    "sample_time": 0.1,
    "duration": 2,
    "parameters": {"gain": 1, "lag": 1, "dead": 0},
    "inputs": {"u": {"min": -5, "max": 5}},
    "outputs": ["y"],
    "reward": {"weights": {"y": 1}},
}
TIMES = np.arange(100) / 10


def lag_log(times=TIMES, gain=2.0, lag=0.5, dead=0.0, start=0.0, noise=0.01, seed=0):
    """Columns of a log whose input changes at every twentieth row."""
    rng = np.random.default_rng(seed)
    u = np.array([1.0, 3, -1, 2, 0.5])[(np.arange(len(times)) // 20 + seed) % 5]
    since = np.maximum(times[:, None] - times - dead, 0)
    y = start * np.exp(-(times - times[0]) / lag) - gain * np.expm1(-since / lag) @ np.diff(u, prepend=0)
    return {"time": times, "u": u, "y": y + noise * abs(gain) * rng.standard_normal(len(times))}


def write_log(path, *logs):
    rows = [
        ",".join("" if v != v else f"{v:.12g}" for v in row) for log in logs for row in zip(*log.values(), strict=True)
    ]
    path.write_text("\n".join([",".join(logs[0]), *rows, ""]))
    return path


def fitted(path, names, changes=None, plant=HEATER, **arguments):
    given = FitArguments(file=str(path), parameters=names, **arguments)
    found = plant_to_fit(plant_spec(changes, plant=plant).env, given.parameters)
    return fit_parameters(found, open_log(found, given, "columns"), given.parameters)
