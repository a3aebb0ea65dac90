import pytest

from dqn_core.diagnostics.env_check import check_env
from dqn_core.errors import SimulatorError
from dqn_core.spec.env import EnvSpec
from tests.support.own_code import COUNTER, HERE


def check(fault, steps=100, **options):
    return check_env(EnvSpec(id=f"{HERE}:Faulty-v0", kwargs={"fault": fault}), steps, **options)


def test_a_sound_simulator_gets_its_counts_and_no_warning():
    found = check_env(EnvSpec(functions=COUNTER), 52)
    assert (found.steps, found.episodes, found.terminated, found.reward_range) == (52, 10, 10, (1, 2))
    assert (found.deterministic, found.leaks, found.warnings) == (True, False, [])
    assert "rgb_array" in found.render_problem


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("unseeded", "not deterministic"),
        ("remembers", "not deterministic"),
        ("shares", "not deterministic"),
        ("strays", "observation left the declared bounds"),
    ],
)
def test_each_fault_gets_its_own_warning(fault, warning):
    (found,) = check(fault).warnings
    assert warning in found


def test_it_ends_when_the_time_is_up_and_says_if_no_episode_did():
    found = check(None, steps=10**9, seconds=0)
    assert found.steps == 1
    assert "env.max_episode_steps" in found.warnings[0]


@pytest.mark.parametrize(("fault", "problem"), [(None, "None"), ("blank", "no image"), ("no_screen", "no screen")])
def test_rendering_is_tried(fault, problem):
    assert problem in str(check(fault).render_problem)


@pytest.mark.parametrize(("fault", "message"), [("raises", "the solver gave up"), ("nan", "NaN")])
def test_what_would_fail_a_run_fails_the_check(fault, message):
    with pytest.raises(SimulatorError, match=message):
        check(fault)
