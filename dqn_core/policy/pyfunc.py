"""The entry point through which MLflow loads a logged policy. It does not import MLflow."""

from typing import Any

import numpy as np

from dqn_core.policy.policy import Policy


class _Model:
    def __init__(self, path: str) -> None:
        self.policy = Policy.load(path)

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> np.ndarray:
        """MLflow passes one input, so a mask comes beside the observations in a dict or a DataFrame."""
        return self.policy.predict(model_input)


def _load_pyfunc(path: str) -> _Model:
    return _Model(path)
