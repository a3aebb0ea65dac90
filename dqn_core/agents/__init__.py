"""The loader of MLflow models of format 1, which name `dqn_core.agents.pyfunc`.

A process that has imported `dqn_core` looks for that module here, and not in the copy that the model carries.
"""
