"""Simulators that fail, hang, exit or read their input."""

import logging
import threading

import pytest

from dqn_core.envs import silence
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.errors import InputError, SimulatorError, Stopped
from dqn_core.policy import evaluation
from dqn_core.policy.gif import record_gif
from dqn_core.spec.reading.load import load_spec
from dqnflow.launch import create_run
from tests.support.cli import wait_for
from tests.support.own_code import HERE
from tests.support.own_networks import stored, untrained
from tests.support.rough import FAULTS, has_ended, rough
from tests.support.runs import TINY, finish, history, opened, train

QUICK = TINY | {"stop.steps": 400, "replay.capacity": 1000}


@pytest.fixture
def faults(tmp_path):
    (tmp_path / "faults").mkdir()
    return tmp_path / "faults"


def ladder(workspace, faults, overrides=None):
    return create_run(workspace, rough("Ladder", faults=str(faults)), None, QUICK | (overrides or {}))


def outcome(run):
    return run.status()["weights_sha256"], history(run)


@pytest.mark.parametrize(
    ("call", "overrides"),
    [(150, {}), (161, {}), (81, {"env.count": 2, "train.overlap": True, "replay.prioritized": {}})],
)
def test_a_failure_keeps_every_step_before_it_and_the_resume_is_exact(workspace, faults, call, overrides):
    whole, broken = finish(ladder(workspace, faults, overrides)), ladder(workspace, faults, overrides)
    (faults / "step-raise").write_text(str(call))
    with pytest.raises(SimulatorError, match=r"step failed with ConnectionError: the licence.*Ladder-v0.*rough.py"):
        finish(broken)
    assert (broken.status()["state"], broken.status()["step"]) == ("failed", (call - 1) * overrides.get("env.count", 1))
    assert outcome(finish(broken)) == outcome(whole)


@pytest.mark.parametrize("error", [ConnectionError("the licence server timed out"), Stopped("Ctrl-C was pressed")])
def test_an_error_on_the_way_back_is_not_blamed_on_nondeterminism(workspace, faults, monkeypatch, caplog, error):
    def fail(_):
        raise error

    monkeypatch.setitem(FAULTS, "raise", fail)
    whole, run = finish(ladder(workspace, faults)), finish(ladder(workspace, faults, {"stop.steps": 200}))
    (faults / "step-raise").write_text("90")
    with pytest.raises(Stopped if isinstance(error, Stopped) else SimulatorError, match=str(error)):
        finish(run, {"stop.steps": 400})
    assert outcome(finish(run)) == outcome(whole)
    assert "deterministic" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "overrides"), [("step-raise", {}), ("reset-exit", {}), ("step-die", {"env.workers": 1})]
)
def test_restarts_lose_no_step_store_no_false_one_and_are_counted(workspace, faults, caplog, fault, overrides):
    run = ladder(workspace, faults, {"env.on_error": "restart", "env.count": 2, "pipeline.evaluate": None, **overrides})
    (faults / fault).write_text("80 always")
    status, batch = finish(run).status(), stored(run)
    assert (status["state"], status["replay"]["size"]) == ("finished", 400)
    assert status["simulator_restarts"] == caplog.text.count("It is restarted") == (2 if overrides else 4)
    assert history(run, "simulator/restarts")[-1][1] == status["simulator_restarts"]
    before, after = (part["observation"][:, 0, 0] for part in (batch.observation, batch.next_observation))
    assert (after == before + 1).all()
    assert ((batch.discount == 0) == (after == 7)).all()
    assert {length for _, length in history(run, "episode/length")} == {7}


def test_a_simulator_that_fails_after_every_restart_fails_the_run(workspace, faults):
    run = ladder(workspace, faults, {"env.on_error": "restart"})
    (faults / "step-raise").write_text("0 always")
    with pytest.raises(SimulatorError, match=r"licence server.*each of 10 restarts"):
        finish(run)


def test_an_evaluation_plays_an_episode_again_that_a_restart_has_cut(faults):
    policy = untrained(rough("Ladder", {"on_error": "restart"}, faults=str(faults)))
    (faults / "step-raise").write_text("10 always")
    assert evaluation.evaluate(policy, policy.spec.eval, 0).lengths == [7] * 10
    (faults / "step-raise").write_text("3 always")
    with pytest.raises(SimulatorError, match="each of 20 attempts"):
        evaluation.evaluate(policy, policy.spec.eval, 0)


def test_a_timeout_ends_a_simulator_that_holds_the_gil_with_all_that_it_started(faults):
    spec = load_spec(rough("Ladder", {"timeout_seconds": 3}, faults=str(faults)))
    (faults / "step-gil").write_text("2")
    with EnvPool(EnvFactory(spec.env), [0]) as pool:
        pool.start()
        pool.step({0: 1})
        with pytest.raises(SimulatorError, match=r"Ladder-v0' did not answer its step within env.timeout_seconds"):
            pool.step({0: 0})
        assert pool.state()["actions"].tolist() == [1]
    wait_for(lambda: all(map(has_ended, (faults / "hanging").read_text().split())))


def test_a_hang_is_told_in_status_and_a_stop_keeps_the_steps_before_it(workspace, faults, monkeypatch, caplog):
    monkeypatch.setattr(silence, "WARNING_SECONDS", 1.0)
    monkeypatch.setitem(FAULTS, "hang", lambda _: threading.Event().wait(600))
    whole, run, seen = finish(ladder(workspace, faults)), ladder(workspace, faults), []
    (faults / "step-hang").write_text("150")

    def stop_once_told():
        seen.append(wait_for(lambda: run.status()["reason"]))
        run.stop_path.touch()

    with opened(run) as session, session.control.listening():
        run.set_state("running")
        threading.Thread(target=stop_once_told, daemon=True).start()
        with pytest.raises(Stopped, match="dqnflow stop"):
            session.train_until(200)
    assert "Ladder-v0' has not answered its step" in seen[0]
    assert seen[0] in caplog.text
    assert run.status()["step"] == 149
    assert outcome(finish(run))[0] == outcome(whole)[0]


def test_a_simulator_in_a_worker_cannot_read_the_requests(faults):
    (faults / "step-input").write_text("1")
    with EnvPool(EnvFactory(load_spec(rough("Ladder", faults=str(faults))).env), [0], 1) as pool:
        pool.start()
        with pytest.raises(SimulatorError, match=r"EOFError.*Ladder-v0"):
            pool.step({0: 0})


def test_a_simulator_that_exits_while_it_is_built_is_refused(workspace, faults):
    (faults / "build-exit").write_text("0")
    with pytest.raises(InputError, match=r"Cannot build .*Ladder-v0.*it called exit\(\)"):
        ladder(workspace, faults)


def test_a_failure_to_close_is_a_warning(workspace, faults, caplog):
    (faults / "close-raise").write_text("0 always")
    assert finish(ladder(workspace, faults)).status()["state"] == "finished"
    assert "close failed with ConnectionError" in caplog.text


def test_a_failure_in_the_plans_trial_is_told(workspace, faults, caplog):
    (faults / "step-raise").write_text("5")
    ladder(workspace, faults)
    assert "the licence server timed out" in caplog.text


@pytest.mark.parametrize(("limit", "warnings"), [(None, 1), (25, 0)])
def test_an_endless_episode_gets_a_warning(workspace, monkeypatch, caplog, limit, warnings):
    monkeypatch.setattr(evaluation, "LONG_EPISODE_STEPS", 20)
    with caplog.at_level(logging.WARNING):
        train(workspace, rough("Ladder", {"max_episode_steps": limit}, length=0), TINY | {"stop.steps": 200})
    assert caplog.text.count("Set env.max_episode_steps") == warnings


def test_a_failure_to_render_is_not_blamed_on_the_step(tmp_path):
    policy = untrained({"env": {"id": f"{HERE}:Faulty-v0", "kwargs": {"fault": "no_screen"}}})
    with pytest.raises(SimulatorError, match=r"^The simulator's render failed with RuntimeError: there is no screen"):
        record_gif(policy, tmp_path / "a.gif", policy.spec.gif, policy.spec.eval, 0)
