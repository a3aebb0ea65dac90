"""Migrations of what describes a run: its spec, its record, its replay's layout and the record of its sweep."""

from dqn_core.runs.documents import Json


def migrate_spec(spec: Json) -> Json:
    """Drop the keys that no longer exist, and respell the values whose meaning has changed."""
    train = {key: value for key, value in spec["train"].items() if key != "compile"}
    if (plant := spec["env"].get("plant")) and "units" not in plant:  # format 3 wrote these values for "unset"
        plant = plant | {key: None for key, unset in (("substeps", 1), ("tolerance", 1e-6)) if plant[key] == unset}
    return spec | {"train": train, "env": spec["env"] | {"plant": plant}}


def migrate_run_record(record: Json) -> Json:
    return record | {"spec": migrate_spec(record["spec"]), "resolved": record.get("resolved", {})}


def migrate_sweep_record(record: Json) -> Json:
    """A sweep that noted no MLflow experiment has that of its first run."""
    runs = {name: run | {"spec": migrate_spec(run["spec"])} for name, run in record["runs"].items()}
    experiments = [run["spec"]["tracking"]["experiment"] for run in runs.values()]
    return ({"experiment": experiments[0]} if experiments else {}) | record | {"runs": runs}


def migrate_layout(layout: Json) -> Json:
    """Before format 3, a shard of replay held one stream."""
    return {"shard_streams": 1} | layout
