import subprocess
import sys
from pkgutil import resolve_name

import pytest

from dqn_core.errors import InputError
from dqn_core.spec.task_arguments import PolicyArguments
from dqn_core.spec.tasks import TASKS
from dqnflow.launch import read_spec
from tests.support.runs import TINY, finish, train


@pytest.mark.parametrize("row", TASKS.values(), ids=TASKS)
def test_a_row_names_functions_that_exist_and_agrees_with_its_arguments(row):
    assert all(callable(resolve_name(name)) for name in (row.function, row.check, row.merge) if name)
    if row.arguments:
        assert issubclass(row.arguments, PolicyArguments) == bool(row.checkpoint)


@pytest.mark.parametrize("task", ["simulate", "export", "register"])
def test_a_task_takes_the_best_policy_unless_its_stage_names_another(task):
    spec = read_spec("cartpole", {"pipeline.it": {"task": task, "at": "end"}})
    assert spec.arguments_of("it", {}).checkpoint == spec.pipeline["it"].checkpoint == "best"
    assert spec.arguments_of("it", {"checkpoint": "Last"}).checkpoint == "last"


def test_a_bad_graph_is_refused_without_importing_torch():
    code = """
import sys
from dqn_core.errors import InputError
from dqnflow.launch import read_spec
try:
    read_spec("cartpole", {"pipeline.ship": {"task": "export", "needs": "gif"}})
except InputError as error:
    print(error, "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "stage 'ship' cannot need 'gif', which runs later" in printed
    assert printed.split()[-1] == "False"


def test_a_resume_that_adds_a_stage_runs_its_tasks_check_and_changes_nothing(workspace):
    run = train(workspace, "moving-dot", TINY)
    record = run.record()
    with pytest.raises(InputError, match=r"^pipeline\.ship: "):
        finish(run, {"pipeline.ship": {"task": "export", "at": "end", "with": {"format": "c"}}})
    assert run.record() == record
