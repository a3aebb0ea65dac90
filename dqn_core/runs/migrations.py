"""Reading the checkpoints of earlier formats. Their files stay as they are; the next checkpoint has the present one."""

from typing import Any

State = dict[str, Any]


def migrate_state(state: State) -> State:
    return _from_format_1(state) if "keeper" in state else state


def _from_format_1(state: State) -> State:
    trainer = state["trainer"]
    agent, learner, collector = trainer["agent"], trainer["learner"], trainer["collector"]
    algorithm = {key: agent[key] for key in ("updates", "target", "optimizers")} | {"acting_network": agent["actor"]}
    if collector:
        explorer = collector.pop("explorer")
        algorithm["noise"], collector["rng"] = explorer["noise"], explorer["rng"]
    names = ("loss", "q_mean", "td_error") if learner["count"] else ()
    return {
        "trainer": {
            **{key: trainer[key] for key in ("step", "prefill", "clock")},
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
        "schedule": state["schedule"],
        "saved_policies": state["keeper"],
    }
