"""Plants for `bptt`. Each takes seconds to compile, so the tests share them, and vary only their parameters."""

from tests.support.plant_models import HERE as MODELS
from tests.support.runs import NO_REPORTS


def servo(t, x, u, p):
    """A dead band and a lag, before a state that runs away if `growth` is positive. Signals are in units of `size`."""
    passed = u[0] - min(max(u[0], -p.band), p.band) if p.band > 0 else u[0]
    return [p.growth * x[0] + x[1], 8 * (p.size * (passed + u[1]) - x[1])]


def servo_reward(signals, p):
    error = signals.e / p.size
    return -p.cost * (p.smooth * error**2 + (1 - p.smooth) * (abs(error) > 0.1) + 0.01 * signals.u_change**2)


SERVO = {
    "ode": f"{__name__}:servo",
    "solver": "rk4",
    "sample_time": 0.1,
    "duration": 3,
    "parameters": {
        "growth": -1,
        "size": 1,
        "band": 0,
        "cost": 1,
        "smooth": 1,
        "noise": 0.002,
        "rate": 100,
        "ceiling": 1e30,
        "goal": {"min": 0.5, "max": 1},
        "load": {"min": -0.3, "max": 0.3},
    },
    "states": ["y", "drive"],
    "inputs": {"u": {"min": -5, "max": 5, "delay": 0.1, "rate": "rate"}},
    "outputs": {"y": {"noise": "noise"}},
    "references": {"r": "goal"},
    "disturbances": {"d": "load"},
    "errors": {"e": {"reference": "r", "output": "y"}},
    "fail": {"limits": {"drive": {"max": "ceiling"}}, "reward": -100},
    "reward": {"function": f"{__name__}:servo_reward"},
}
UNCOMPILED = SERVO | {"ode": f"{MODELS}:spring", "compile": False}
PID = {"controller.pid": {"u": {"kp": 0.3, "ki": 0.2}}}
ROUND = 32 * 30
QUICK = NO_REPORTS | {"train.threads": 1, "pipeline.evaluate": None}


def servo_spec(**parameters):
    return {"env": {"plant": SERVO | {"parameters": SERVO["parameters"] | parameters}}}
