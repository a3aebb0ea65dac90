"""The spec's `controller`."""

import pytest

from dqn_core.errors import InputError
from dqn_core.spec.controller import loops_as_written
from dqn_core.spec.loop import Loop
from dqn_core.spec.stage_specs import phase_spec
from tests.support.controllers import PID, loaded_spec


def test_loops_end_the_observation_in_every_variant_of_the_plant():
    loops = [{"error": "e", "kp": 2, "kd": -1}, {"signal": "load", "kp": 1}]
    spec = loaded_spec({"controller.pid.u": loops, "pipeline.train.set": {"env.kwargs.gain": 3}})
    env = phase_spec(spec, "train").env
    plant = env.plant.with_parameters(env.kwargs)
    assert plant.loops == (Loop("u", "y", "r", 2, 0, -1, 0.05), Loop("u", "load", 0, 1))
    assert plant.observed[5:] == ["u_y_p", "u_y_i", "u_y_d", "u_load_p", "u_load_i", "u_load_d"]
    assert loaded_spec({"controller.pid": loops_as_written(plant.loops, plant.errors)}).env.plant.loops == plant.loops


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"controller.pid.uu": {"kp": 1}}, "'uu' is no input of the plant. Did you mean 'u'"),
        ({"controller.pid.u.error": "ee"}, "'ee' is not in env.plant.errors. Did you mean 'e'"),
        ({"controller.pid.u.kpp": 1}, "controller.pid.u.kpp: unknown key. Did you mean 'kp'"),
        ({"controller.pid.u.signal": "time"}, "'time' is not measured"),
        ({"controller.pid.u": {"signal": "y", "error": "e"}}, "not both"),
        ({"controller.pid.u": [{"kp": 1}, {"ki": 1}]}, "two loops on 'y'"),
        ({"controller.pid.u": {"kp": 0, "ki": 0, "kd": 0}}, "needs its gains"),
        ({"controller.pid.u": None}, "needs a loop"),
        ({"controller.authority": 1.5}, "controller.authority"),
        ({"env.wrappers": ["gymnasium.wrappers:ClipAction"]}, "cannot have env.wrappers"),
        ({"env": {"plant": None, "id": "Pendulum-v1"}}, "needs an env.plant"),
        ({"agent.kind": "dqn"}, "controller is for .*sac.*, not dqn"),
    ],
)
def test_a_controller_that_cannot_work_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        loaded_spec(PID | changes)
