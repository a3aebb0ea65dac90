import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import MultiDiscrete

import dqnflow
from dqn_core.errors import InputError
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.file import PolicyFile
from dqn_core.policy.pyfunc import _load_pyfunc
from dqn_tasks.tracking.mlflow_store import MlflowStore
from dqn_tasks.tracking.mlflow_sync import MlflowSync
from tests.support.exports import scrambled
from tests.support.own_code import noise_spec, sample_batch
from tests.support.runs import TINY, train

LOAD = """
import json, sys
import mlflow, numpy, pandas

mlflow.set_tracking_uri(sys.argv[1])
model, batch = mlflow.pyfunc.load_model(sys.argv[2]), numpy.load(sys.argv[3])
actions = [model.predict(x).tolist() for x in (batch, pandas.DataFrame(batch), batch.tolist(), batch[:1])]
print(json.dumps({"actions": actions, "code": sys.modules["dqn_core"].__file__, "modules": list(sys.modules)}))
"""


def test_the_logged_model_acts_on_a_batch_like_the_best_policy(workspace, tmp_path):
    import mlflow

    run, store = train(workspace, "cartpole", TINY, "run"), MlflowStore(workspace)
    try:
        MlflowSync(store, run).sync("finished", None)
    finally:
        mlflow.set_tracking_uri(None)
    np.save(tmp_path / "batch.npy", batch := np.random.default_rng(0).normal(0, 3, (300, 4)))
    expected = dqnflow.load_policy("run", home=workspace.home).predict(batch).tolist()
    assert set(expected) == {0, 1}

    command = [sys.executable, "-c", LOAD, store.uri, run.status()["mlflow_model_uri"], tmp_path / "batch.npy"]
    loaded = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert loaded.returncode == 0, loaded.stderr
    found = json.loads(loaded.stdout)
    assert found["actions"] == [expected, expected, expected, expected[:1]]
    # It runs on the code that it carries.
    assert found["code"].startswith(str(workspace.mlruns_path))
    assert not {"dqnflow", "dqn_tasks", "prefect"} & set(found["modules"])


@pytest.mark.parametrize("observation", ["vector", "odd_keys"])
def test_a_mask_comes_beside_the_observations_in_a_dict_or_a_data_frame(tmp_path, observation):
    policy = scrambled(noise_spec(observation), {"network.normalize": "running"}, MultiDiscrete([2, 3]), masked=True)
    file = PolicyFile(policy.spec.to_json(), policy.spaces.to_json(), 0, weights_of(policy.network))
    (tmp_path / "policy.safetensors").write_bytes(file.to_bytes())
    model, batch = _load_pyfunc(tmp_path / "policy.safetensors"), sample_batch(policy.spaces.observation, 2)
    columns = batch if isinstance(batch, dict) else {"observation": batch}
    columns = columns | {"action_mask": np.int8([[0, 1, 0, 0, 1], [1, 0, 0, 1, 0]])}
    for given in (columns, pd.DataFrame({name: values.tolist() for name, values in columns.items()})):
        assert model.predict(given).tolist() == [[1, 2], [0, 1]]
    with pytest.raises(InputError, match="a dict of the observation and action_mask"):
        model.predict(batch)
