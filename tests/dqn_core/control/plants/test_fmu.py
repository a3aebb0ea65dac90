import os
import sys
import tempfile

import fmpy
import numpy as np
import pytest

from dqn_core.errors import InputError
from tests.support.fmus import compile_lag, lag_fmu
from tests.support.plant_models import LAG, episode, make, response


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_lag(tmp_path_factory.mktemp("lag"))


@pytest.fixture(params=[2, 3])
def plant(request, tmp_path, library):
    return {**LAG, "ode": None, "fmu": lag_fmu(tmp_path / "lag.fmu", library, request.param)}


def test_parameters_start_values_and_disturbances_reach_the_fmu(plant):
    found = response({"states.y": -1, "disturbances.d": 0.5, "substeps": 2}, plant=plant, kwargs={"gain": 3})
    assert found["y"] == pytest.approx(4.5 - 5.5 * np.exp(-2 * found["time"]))
    assert response({"states": ["y"]}, plant=plant)["y"][0] == 0.25


@pytest.mark.parametrize(("how", "instances"), [("new_instance", 3), ("reset", 1)])
def test_each_episode_starts_afresh(plant, how, instances):
    with make({"fmu_reset": how, "outputs": ["y", "instances"], "states": []}, plant=plant) as env:
        first, _, third = (episode(env) for _ in range(3))
    assert (first["y"] == third["y"]).all()
    assert third["instances"][0] == instances


def test_an_fmu_with_one_instance_to_a_process_runs_twice_and_leaves_no_files(plant, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with make(plant=plant) as one, make(plant=plant) as other:
        other.reset()
        found = episode(one, lambda _: other.step([-3]) and 1)
    assert found["y"] == pytest.approx(2 - 2 * np.exp(-2 * found["time"]))
    assert [path.name for path in tmp_path.iterdir()] == ["lag.fmu"]


def test_it_is_linearised_through_its_start_values(plant):
    with make(plant=plant) as env:
        assert np.ravel(env.unwrapped.linearize()) == pytest.approx([np.exp(-0.2), 2 - 2 * np.exp(-0.2), 1, 0])
    with make({"states": [], "outputs": ["y"]}, plant=plant) as env, pytest.raises(InputError, match="all its states"):
        env.unwrapped.linearize()


def test_an_error_of_the_fmu_is_not_passed_over(plant):
    with pytest.raises(Exception, match="DoStep failed with status 3"):
        response(plant=plant, control=4.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs.tau": {"min": 0, "max": 1}}, "inputs: lag.fmu has no scalar input 'tau'. Choose from: d, u"),
        ({"outputs": ["y", "instance"]}, "no scalar variable 'instance'. Did you mean 'instances'"),
        ({"states.instances": 1}, "no scalar start value 'instances'"),
        ({"parameters.taus": 1}, "no scalar parameter 'taus'. Did you mean 'tau'"),
        ({"fmu": __file__}, "cannot read"),
    ],
)
def test_names_are_checked_against_the_fmu(plant, changes, message):
    with pytest.raises(InputError, match=message):
        make(changes, plant=plant)


def test_an_fmu_that_cannot_run_here_is_refused(tmp_path, library, monkeypatch):
    def refused(message, **options):
        with pytest.raises(InputError, match=message):
            make({"ode": None, "fmu": lag_fmu(tmp_path / "lag.fmu", library, **options)})

    refused("not a co-simulation FMU", kind="ModelExchange")
    refused("has no binary for .*, only: win64", platform="win64")
    path = lag_fmu(tmp_path / "lag.fmu", library)
    monkeypatch.setitem(sys.modules, "fmpy", None)
    with pytest.raises(InputError, match="extra 'fmu'"):
        make({"ode": None, "fmu": path})


def test_an_fmu_for_arm_linux_runs_there_alone(tmp_path, library, monkeypatch):
    with monkeypatch.context() as arm:
        for module in (fmpy, fmpy.fmi3):
            arm.setattr(module, "platform_tuple", "aarch64-linux")
        plant = {**LAG, "ode": None, "fmu": lag_fmu(tmp_path / "lag.fmu", library, 3)}
        assert response(plant=plant)["y"][-1] == pytest.approx(2 - 2 * np.exp(-4))
    monkeypatch.setattr(fmpy, "platform_tuple", "x86_64-linux")
    with pytest.raises(InputError, match="has no binary for x86_64-linux, only: aarch64-linux"):
        make(plant=plant)


@pytest.mark.parametrize("version", [2, 3])
def test_a_binary_that_does_not_load_changes_nothing(tmp_path, monkeypatch, version):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"cannot load lag.fmu: .*lag.fmu/binaries"):
        make({"ode": None, "fmu": lag_fmu(tmp_path / "lag.fmu", __file__, version)})
    assert os.listdir() == ["lag.fmu"]
