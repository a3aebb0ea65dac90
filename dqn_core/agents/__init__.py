"""MLflow models that release 1 logged name `dqn_core.agents.pyfunc` as their loader, so that module stays."""
