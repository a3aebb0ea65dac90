import json
from collections import namedtuple

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations

from dqn_core.algorithms.build import build_network
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.file import PolicyFile
from dqn_core.policy.policy import Policy
from dqn_core.spec.reading.load import load_spec
from dqn_tasks.tracking.models import model_options

NAMES = ["speed", "current", "target"]
PLANT = {
    "ode": "unused:dynamics",
    "sample_time": 1,
    "duration": 1,
    "states": ["speed", "current"],
    "inputs": {"volts": {"min": -1, "max": 1}},
    "references": {"target": 1},
    "reward": {"weights": {"speed": 1}},
}
LOG = {"replay": "log.csv", "offline": True}
IMPORT = {"task": "import_data", "at": "start", "with": {"file": "log.csv", "columns": {"obs": NAMES}}}
VECTOR, PARTS = Box(-9, 9, (3,)), Dict([(name, Box(-9, 9, (1,))) for name in NAMES])
ROWS = np.random.default_rng(0).normal(size=(4, 3)).round(2)
TABLE = pd.DataFrame(ROWS, columns=NAMES).assign(note=1.0)[["note", "target", "speed", "current"]]


def policy_of(spec, space=VECTOR, action=None):
    spec = load_spec(spec, {"agent.kind": "dqn" if action else "td3", "network.hidden": [8]})
    spaces = Spaces(space, action or Box(-1, 1, (1,)))
    return Policy(spec, spaces, weights_of(build_network(spec, spaces)))


def served(policy, folder):
    file = PolicyFile(policy.spec.to_json(), policy.spaces.to_json(), 0, weights_of(policy.network))
    (folder / "file").write_bytes(file.to_bytes())
    mlflow.pyfunc.save_model(folder / "model", **model_options(folder / "file", folder) | {"code_paths": None})
    return mlflow.pyfunc.load_model(folder / "model")


def posted(model, body):
    """The reply of MLflow's scoring server to CSV text or to JSON."""
    request = (body, "text/csv") if isinstance(body, str) else (json.dumps(body), "application/json")
    return json.loads(invocations(*request, model, model.metadata.get_input_schema()).response)["predictions"]


@pytest.mark.parametrize(
    ("spec", "space"),
    [
        ({"env": {"plant": PLANT}}, VECTOR),
        ({"env": {"plant": PLANT, "wrappers": ["unused:Wrapper"]}}, VECTOR),
        ({"init": LOG | {"columns": {"observation": NAMES}}}, VECTOR),
        ({"init": {"offline": True}, "pipeline": {"log": IMPORT}}, VECTOR),
        ({"init": LOG}, PARTS),
    ],
)
def test_a_policy_takes_its_inputs_by_name(spec, space):
    policy = policy_of(spec, space)
    expected = policy.predict(ROWS if space is VECTOR else dict(zip(NAMES, ROWS.T[..., None], strict=True)))
    tensors = {name: torch.tensor(values) for name, values in TABLE.to_dict("list").items()}
    for table in (TABLE, TABLE.to_dict("list"), TABLE.to_dict("records"), TABLE.to_records(), tensors):
        np.testing.assert_array_equal(policy.predict(table), expected, strict=True)
    row = TABLE.iloc[2]
    for one in (row, dict(row), TABLE[2:3], TABLE.to_records()[2], namedtuple("Row", TABLE.columns)(*row)):
        np.testing.assert_allclose(policy.act(one), expected[2], atol=1e-6, strict=True)
    for call, wrong, message in [
        (
            policy.predict,
            TABLE.rename(columns={"speed": "Speed"}),
            r"no 'speed'.* was given note, target, Speed, current",
        ),
        (policy.act, row.drop("current"), "no 'current'"),
        (policy.predict, TABLE.rename(columns={"note": "speed"}), "two columns named 'speed'"),
        (policy.act, TABLE, "has 4 rows"),
    ]:
        with pytest.raises(InputError, match=message):
            call(wrong)


def test_numbered_columns_count_by_their_numbers_and_others_by_position_if_the_policy_has_no_names():
    policy, rows = policy_of({"init": LOG}, Box(-9, 9, (12,))), np.tile(ROWS, 4) * np.arange(12)
    log = pd.DataFrame(rows).add_prefix("obs_").assign(action=0, next_obs_0=1).sort_index(axis=1)
    for table in (log, pd.DataFrame(rows), pd.DataFrame(rows).add_prefix("x")):
        np.testing.assert_array_equal(policy.predict(table), policy.predict(rows))
    with pytest.raises(InputError, match="numbered from 0 or 1, with no gap"):
        policy.predict(log.drop(columns="obs_3").assign(obs_12=0))


@pytest.mark.parametrize("space", [VECTOR, PARTS])
def test_a_served_model_has_a_signature_and_takes_tables_by_name(tmp_path, space):
    policy = policy_of({"init": LOG} if space is PARTS else {"env": {"plant": PLANT}}, space)
    model, expected = served(policy, tmp_path), policy.predict(TABLE).tolist()
    assert model.metadata.get_input_schema().input_names()[-3:] == NAMES
    assert model.metadata.get_output_schema().inputs[0].shape == (-1, 1)
    assert model.predict(TABLE).tolist() == model.predict(TABLE.to_dict("list")).tolist() == expected
    records = TABLE.to_dict("records")
    bodies = [{"dataframe_split": TABLE.to_dict("split")}, {"dataframe_records": records}, {"instances": records}]
    bodies += [{"inputs": TABLE.to_dict("list")}, {"inputs": records}]
    if space is VECTOR:
        bodies += [TABLE.to_csv(index=False), {"inputs": ROWS.tolist()}, {"dataframe_split": {"data": ROWS.tolist()}}]
        for unnamed in (ROWS, ROWS.astype(np.float32), ROWS.tolist(), pd.DataFrame(ROWS)):
            assert model.predict(unnamed).tolist() == expected
        with pytest.raises(InputError, match=r"has shape \(4, 4\)"):
            model.predict(np.tile(ROWS, 2))
    assert [posted(model, body) for body in bodies] == [expected] * len(bodies)
    for wrong in (TABLE.drop(columns="speed"), TABLE.add_prefix("x")):
        with pytest.raises((InputError, MlflowException), match="speed"):
            model.predict(wrong)


def test_each_cell_of_a_served_stack_holds_its_signals_last_values(tmp_path):
    policy, stacks = policy_of({"env": {"plant": PLANT, "stack": 2}}), ROWS.reshape(2, 2, 3)
    model, expected = served(policy, tmp_path), policy.predict(stacks).tolist()
    table = pd.DataFrame({name: stacks[..., at].tolist() for at, name in reversed(list(enumerate(NAMES)))})
    assert model.predict(table).tolist() == model.predict(stacks).tolist() == expected
    assert posted(model, {"dataframe_split": table.to_dict("split")}) == expected
    with pytest.raises(InputError, match=r"'speed' has shape \(2,\), but must hold its last 2 values, oldest first"):
        model.predict(TABLE[:2])


def test_the_signature_of_discrete_actions_is_what_the_model_returns(tmp_path):
    model = served(policy_of({"init": LOG}, action=Discrete(3, dtype=np.int8)), tmp_path)
    (output,), actions = model.metadata.get_output_schema().inputs, model.predict(ROWS)
    assert (output.type, output.shape, actions.shape) == (actions.dtype, (-1,), (4,))
