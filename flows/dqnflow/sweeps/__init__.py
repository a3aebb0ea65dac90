"""Running a sweep: in processes of this machine, or on a Prefect work pool."""
