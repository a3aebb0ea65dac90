"""The entry point through which MLflow loads a logged policy. It does not import MLflow."""

from typing import Any

import numpy as np

from dqn_core.policy.policy import Policy


class _MlflowModel:
    def __init__(self, path: str) -> None:
        self.policy = Policy.load(path)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """Choose actions. MLflow passes one input, so a mask comes beside the observations in a dict or DataFrame."""
        return self.policy.predict(model_input)


def _load_pyfunc(path: str) -> _MlflowModel:
    return _MlflowModel(path)
