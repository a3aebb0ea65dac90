"""The entry point through which MLflow loads a logged policy. It does not import MLflow.

MLflow calls `Policy.predict` with one input, so a mask or a recurrent state comes beside the observations in a dict
or DataFrame.
"""

from dqn_core.policy.policy import Policy

_load_pyfunc = Policy.load
