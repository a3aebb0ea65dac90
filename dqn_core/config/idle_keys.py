"""Finding keys that a spec sets, but that its other choices leave without effect."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from dqn_core.config.kinds import built_in_kind, readers_of
from dqn_core.config.spec import Spec


def idle_keys(spec: Spec) -> Iterator[str]:
    """One message per such key. They are not refused, since a spec may inherit them from a preset."""
    agent, target = spec.agent, spec.agent.target.kind
    needs = {
        "network.motion_scale": (spec.env.stack > 1, "env.stack is above 1"),
        "agent.target.tau": (target == "soft", "agent.target.kind is soft"),
        "agent.target.period": (target == "hard", "agent.target.kind is hard"),
        "agent.atoms": (agent.loss in ("c51", "quantile"), "agent.loss is c51 or quantile"),
        "agent.v_min": (agent.loss == "c51", "agent.loss is c51"),
        "agent.v_max": (agent.loss == "c51", "agent.loss is c51"),
        "agent.iqn": (agent.loss == "iqn", "agent.loss is iqn"),
        "agent.sac.target_entropy": (agent.sac.learn_temperature, "agent.sac.learn_temperature is true"),
        "network.impala": (spec.network.conv == "impala", "network.conv is impala"),
        "optimizer.centered": (spec.optimizer.kind == "rmsprop", "optimizer.kind is rmsprop"),
        "optimizer.decay": (spec.optimizer.kind == "rmsprop", "optimizer.kind is rmsprop"),
    }
    if kind := built_in_kind(agent.kind):
        for key in ("agent.epsilon", "agent.noise", "agent.td3", "agent.sac"):
            needs[key] = (key in kind.keys, f"agent.kind is {readers_of(key)}")
    for key, (applies, condition) in needs.items():
        *path, name = key.split(".")
        section: Any = reduce(getattr, path, spec)
        if not applies and getattr(section, name) != type(section).model_fields[name].default:
            yield f"{key} has no effect here. It applies only when {condition}."
