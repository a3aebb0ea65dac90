"""Reading the checkpoints of earlier formats. Their files stay as they are; the next checkpoint has the present one."""

import json
from typing import Any

State = dict[str, Any]

UNKNOWN_TERMS = "unknown"


def migrate_state(state: State, pipeline: State) -> State:
    """`pipeline` is that of the spec which the checkpoint recorded."""
    state = _from_format_1(state) if "keeper" in state else state
    return state if "verdicts" in state else _from_format_3(state, pipeline)


def stages_in(manifest: State) -> State:
    """The `stages` of `status`. Format 1 knew only which stages had run."""
    if "stages" in manifest["summary"]:
        return dict(manifest["summary"]["stages"])
    return {name: {"state": "done", "outputs": {}} for name in manifest["state"].get("schedule", {}).get("done", ())}


def _from_format_3(state: State, pipeline: State) -> State:
    """Results had no fingerprints. The last of each stage that ships becomes a verdict, on terms that no gate has."""
    stages, phase_number = json.loads(state["stages"]), state["schedule"]["phase"]

    def records(stored: State) -> State:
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


def _from_format_1(state: State) -> State:
    trainer = state["trainer"]
    agent, learner, collector = trainer["agent"], trainer["learner"], trainer["collector"]
    algorithm = {key: agent[key] for key in ("updates", "target", "optimizers")} | {"acting_network": agent["actor"]}
    if collector:
        explorer = collector.pop("explorer")
        algorithm["noise"], collector["rng"] = explorer["noise"], explorer["rng"]
    names = ("loss", "q_mean", "td_error") if learner["count"] else ()
    records = {name: {"state": "done", "step": step} for name, step in state["schedule"]["done"].items()}
    return {
        "trainer": {
            **{key: trainer[key] for key in ("step", "prefill")},
            "algorithm": algorithm,
            "learner": {
                "updates": agent["updates"],
                "sums": learner["sums"][: len(names)],
                "counts": dict.fromkeys(names, learner["count"]),
                "averages": {name.removeprefix("train/"): value for name, value in learner["averages"].items()},
            },
            "prefetcher": trainer["feeder"],
            "collector": collector,
        },
        "scores": trainer["scores"],
        "clock": trainer["clock"],
        "phase": {"start": 0, "start_seconds": 0.0, "scores": trainer["scores"], "restarts": 0},
        "schedule": state["schedule"] | {"phase": 0},
        "stages": json.dumps({"jobs": [], "records": records}),
        "evaluated_on": None,
        "saved_policies": state["keeper"],
    }
