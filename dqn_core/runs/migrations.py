"""Migrations of stored data to the present format, so that every reader and `load_state` knows that format alone.

A migration runs in memory as a file is read, and leaves the file as it is. It changes nothing in data that has the
present format. A spec key that is merely new needs no migration, since a stored spec gets its default.
"""

import json

import numpy as np

from dqn_core.runs.documents import Json

UNKNOWN_TERMS = "unknown"
"""The terms of a verdict whose gates were not recorded."""


def migrate_spec(spec: Json) -> Json:
    """Drop the keys that no longer exist, and respell the values whose meaning has changed."""
    train = {key: value for key, value in spec["train"].items() if key != "compile"}
    if (plant := spec["env"].get("plant")) and "units" not in plant:  # format 3 wrote these values for "unset"
        plant = plant | {key: None for key, unset in (("substeps", 1), ("tolerance", 1e-6)) if plant[key] == unset}
    plant = plant and {"compile": False} | plant  # compiled, it would round otherwise than the episodes that are open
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


def migrate_manifest(manifest: Json) -> Json:
    """Migrate a manifest, and with it the checkpoint's state, in which arrays are still only named."""
    record, summary, state = migrate_run_record(manifest["run"]), manifest["summary"], manifest["state"]
    if "keeper" in state:
        state = _from_format_1(state)
    if "phase" not in state:
        summary = summary | {"stages": {name: {"state": "done", "outputs": {}} for name in state["schedule"]["done"]}}
        state = _with_phases(state)
    if "verdicts" not in state:
        state = _with_verdicts(state, record["spec"]["pipeline"])
    state = {"simulator_restarts": 0} | state
    state["scores"] = {"sums": {}} | state["scores"]
    state["phase"] = state["phase"] | {"scores": {"sums": {}} | state["phase"]["scores"]}
    state["trainer"] = {"round_begun_at": -1} | state["trainer"]
    state["saved_policies"] = {"best_is_outdated": False} | state["saved_policies"]
    machine = {"code": {}, "changed": [], "kernels": "torch"} | manifest["machine"]
    migrated = {"run": record, "summary": summary, "state": state, "machine": machine}
    return {"pending": [], "saved_for_stages": []} | manifest | migrated


def migrate_arrays(trainer: Json, record: Json) -> None:
    """Migrate a trainer's state in place, once its arrays are loaded. `record` is the run's."""
    spec, learner, collector = record["spec"], trainer["learner"], trainer["collector"]
    learner["sums"] = learner["sums"][: len(learner["counts"])]  # format 1 kept sums even of no updates
    if "normalizer" not in trainer:  # before format 4, rewards were never scaled, and n_step had no schedule
        trainer["prefetcher"]["horizon"] = spec["agent"]["n_step"]
        zeros = np.zeros(spec["env"]["count"])
        trainer["normalizer"] = {"rows": trainer.pop("normalized_rows", 0), "returns": zeros, "episodes": zeros}
    if spec["agent"]["kind"] in ("ddpg", "td3"):  # an offline run of format 1 has no noise
        trainer["algorithm"].setdefault("noise", np.zeros((spec["env"]["count"], *record["spaces"]["action"]["shape"])))
    if collector and isinstance(envs := collector["envs"], list):  # formats 1 and 2
        collector["envs"] = _packed_histories(envs)
        collector["unfinished"] = {"actions": None, "waiting": list(range(len(envs))), "ended": []}


def _packed_histories(envs: list[Json]) -> Json:
    """Join the environments' action histories into a few arrays. No trails of digests were recorded."""
    lengths = [-1 if env["actions"] is None else len(env["actions"]) for env in envs]
    actions = [env["actions"] for env, length in zip(envs, lengths, strict=True) if length > 0]
    return {
        "seedings": np.array([env["seedings"] for env in envs]),
        "digests": np.array([env["digest"] for env in envs], np.uint32),
        "lengths": np.array(lengths),
        "actions": np.concatenate(actions) if actions else np.zeros(0),
        "trails": np.zeros(0, np.uint8),
    }


def _with_verdicts(state: Json, pipeline: Json) -> Json:
    """Before format 4, results had no fingerprints and a run kept no verdicts.

    The last result of each stage that ships becomes a verdict, on terms that no gate has.
    """
    stages, phase_number = json.loads(state["stages"]), state["schedule"]["phase"]

    def records(stored: Json) -> Json:
        kept = ("state", "step", "outputs", "reason")
        return {
            name: {key: record[key] for key in kept if key in record}
            | {"phase_number": phase_number, "fingerprint": None}
            for name, record in stored.items()
        }

    def is_gated(name: str) -> bool:
        stage = pipeline[name]
        return stage["task"] != "train_epoch" and bool(stage["when"] or any(map(is_gated, stage["needs"])))

    verdicts = [
        {"stage": name, "step": record["step"], "phase_number": phase_number, "refusal": record["reason"]}
        | {key: record["outputs"].get(key) for key in ("weights_sha256", "file", "uri", "version")}
        | {"terms": UNKNOWN_TERMS if is_gated(name) else None}
        for name, record in stages["records"].items()
        if pipeline.get(name, {}).get("task") in ("export", "register") and record["state"] != "failed"
    ]
    jobs = [job | {"upstream": records(job["upstream"])} for job in stages["jobs"]]
    text = json.dumps({"records": records(stages["records"]), "jobs": jobs, "outdated": {}})
    return state | {"stages": text, "verdicts": verdicts, "module_settings": []}


def _with_phases(state: Json) -> Json:
    """Format 1, and format 2 at first, had one phase and knew only which stages had run, not their results."""
    records = {name: {"state": "done", "step": step} for name, step in state["schedule"]["done"].items()}
    return state | {
        "clock": state["trainer"]["clock"],
        "phase": {"start": 0, "start_seconds": 0.0, "scores": state["scores"], "restarts": 0},
        "schedule": state["schedule"] | {"phase": 0},
        "stages": json.dumps({"jobs": [], "records": records}),
    }


def _from_format_1(state: Json) -> Json:
    """Format 1 divided the trainer into other parts."""
    trainer = state["trainer"]
    agent, learner, collector = trainer["agent"], trainer["learner"], trainer["collector"]
    algorithm = {key: agent[key] for key in ("updates", "target", "optimizers")} | {"acting_network": agent["actor"]}
    if collector:
        collector = dict(collector)
        explorer = collector.pop("explorer")
        algorithm["noise"], collector["rng"] = explorer["noise"], explorer["rng"]
    names = ("loss", "q_mean", "td_error") if learner["count"] else ()
    return {
        "trainer": {
            **{key: trainer[key] for key in ("step", "prefill", "clock")},
            "algorithm": algorithm,
            "learner": {
                "updates": agent["updates"],
                "sums": learner["sums"],
                "counts": dict.fromkeys(names, learner["count"]),
                "averages": {name.removeprefix("train/"): value for name, value in learner["averages"].items()},
            },
            "prefetcher": trainer["feeder"],
            "collector": collector,
        },
        "scores": trainer["scores"],
        "schedule": state["schedule"],
        "saved_policies": state["keeper"],
    }
