"""Parameters that nothing reads, and inputs without real limits."""

import functools

import numpy as np
import pytest

from dqn_core.control.plants.checks import check_new_plant
from dqn_core.errors import InputError
from dqnflow.launch import create_run
from tests.support.plant_models import HERE, LAG, plant_spec

DRAWN = {"min": 1, "max": 2}


def _penalty(q):
    return q.extra


class _Costs:
    def of(self, p):
        return p["extra"]


_COSTS = _Costs()


def on_a_rare_branch(signals, p):
    return _penalty(p) if signals.time > 100 else 0


def through_an_object(signals, p):
    return _COSTS.of(p) if signals.time > 100 else 0


def by_a_computed_name(signals, p):
    return p["EXTRA".lower()]


def all_at_once(signals, p):
    return sum(vars(p).values())


_TERMS = [functools.partial(_penalty)]


def through_a_partial(signals, p):
    return _TERMS[0](p) if signals.time > 100 else 0


def with_a_local(signals, p):
    extra = np.abs(signals.y)
    return -extra


@pytest.mark.parametrize(
    "name", ["on_a_rare_branch", "through_an_object", "by_a_computed_name", "all_at_once", "through_a_partial"]
)
def test_a_parameter_that_a_function_reads_is_accepted(name):
    check_new_plant(plant_spec({"parameters.extra": DRAWN, "reward.function": f"{__name__}:{name}"}).env)


@pytest.mark.parametrize("name", ["extra", "y"])
def test_an_odes_parameter_that_nothing_reads_may_not_be_varied(name):
    changes = {f"parameters.{name}": 1, "reward.function": f"{__name__}:with_a_local"}
    constant = plant_spec(changes).env
    check_new_plant(constant)
    check_new_plant(plant_spec(changes, {"gain": 3}).env, constant)
    for env, before in [
        (plant_spec(changes | {f"parameters.{name}": DRAWN}).env, None),
        (plant_spec(changes, {name: 2}).env, None),
        (plant_spec(changes, {name: 2}).env, constant),
        (plant_spec(changes | {f"parameters.{name}": 2}).env, constant),
    ]:
        with pytest.raises(InputError, match=f"nothing uses '{name}'"):
            check_new_plant(env, before)


def test_a_function_does_not_excuse_the_parameters_of_matrices(tmp_path):
    np.savez(tmp_path / "lag.npz", A=[[-1]], B=[[1]])
    plant = LAG | {"ode": None, "state_space": str(tmp_path / "lag.npz"), "reward": {"function": f"{HERE}:distance"}}
    with pytest.raises(InputError, match=r"nothing uses 'tau'\. The matrices of a file are fixed"):
        check_new_plant(plant_spec(plant=plant).env)


@pytest.mark.parametrize(("low", "high"), [(-3.4e38, 3.4e38), (0, 1e9), (-1e300, 0), (1e8, 1e8 + 1)])
def test_an_input_needs_real_limits(low, high):
    with pytest.raises(InputError, match=r"env\.plant\.inputs\.u: "):
        check_new_plant(plant_spec({"inputs.u": {"min": low, "max": high}}).env)


@pytest.mark.parametrize(
    "overrides",
    [
        {"env.kwargs.extra": DRAWN},
        {"pipeline.train.set": {"env.kwargs.extra": 2}},
        {"pipeline.trial": {"task": "simulate", "at": "end", "for_each": {"env.kwargs.extra": [1, 2]}}},
        {"pipeline.evaluate.set": {"env.plant.parameters.extra": 2}},
    ],
)
def test_no_run_begins_that_would_vary_nothing(workspace, overrides):
    with pytest.raises(InputError, match="nothing uses 'extra'"):
        create_run(workspace, plant_spec({"parameters.extra": 1}).to_json(), "idle", overrides)
    assert not (workspace.runs_path / "idle").exists()
