"""Reading the checkpoints of earlier formats. Their files stay as they are; the next checkpoint has the present one."""

import json
from typing import Any

State = dict[str, Any]


def migrate_state(state: State) -> State:
    return _from_format_1(state) if "keeper" in state else state


def stages_in(manifest: State) -> State:
    """The `stages` of `status`. Format 1 knew only which stages had run."""
    if "stages" in manifest["summary"]:
        return dict(manifest["summary"]["stages"])
    return {name: {"state": "done", "outputs": {}} for name in manifest["state"].get("schedule", {}).get("done", ())}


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
        "stages": json.dumps({"jobs": [], "records": records, "rules": None, "work": {}}),
        "evaluated_on": None,
        "saved_policies": state["keeper"],
    }
