"""Running pipelines on Prefect: flows, task runs, and a run's page."""
