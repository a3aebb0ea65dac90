import multiprocessing
import sys
import time

import pytest

from dqn_core.processes.child import Child
from tests.support.cli import ROOT

ECHO = """
import sys, time
print("noise while it is imported")

def main(parent, code):
    parent.send(sys.stdin.read())
    for message in parent:
        parent.send(message)
        if message == "hang":
            time.sleep(600)
    return int(code)
"""


@pytest.fixture
def echo(tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(ECHO)
    (tmp_path / "sitecustomize.py").write_text("print('a banner', flush=True)")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}")
    child = Child.start("echo", 7, log_path=tmp_path / "logs/echo.log")
    assert child.receive() == ""
    yield child
    child.close()


def test_messages_of_any_size_pass_and_prints_go_to_the_log(echo, tmp_path):
    echo.send(large := bytes(range(256)) * 9000)
    assert echo.receive() == large
    assert echo.close(60) == 7
    echo.send("too late")
    assert (tmp_path / "logs/echo.log").read_text() == "noise while it is imported\n"


def test_one_that_does_not_end_is_killed(echo):
    echo.send("hang")
    assert (echo.receive(), echo.close(0.1)) == ("hang", -9)


def test_one_that_is_asked_to_stop_and_does_not_is_killed(echo):
    echo.ask_to_stop("hang", kill_after=0.1)
    assert echo.has_ended(60)
    assert (echo.stop_reason, echo.close()) == ("hang", -9)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_fork_does_not_keep_a_child_waiting_for_its_input(echo):
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
    fork.start()
    try:
        assert echo.close(60) == 7
    finally:
        fork.kill()
