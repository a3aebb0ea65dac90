"""Finding keys that a spec sets, but that its other choices leave without effect."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from dqn_core.errors import InputError
from dqn_core.spec.kinds import KINDS, kind_of, names_of, readers_of
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.merging import flatten

_NOT_OF_THE_CLOSED_LOOP = (
    *(f"agent.{key}" for key in ("gamma", "n_step", "loss", "clip_rewards", "return_scale", "behavior_cloning")),
    "agent.n_step_scale",
    "network.normalize",
)
_OF_CLONING = ("train.batch_size", "train.steps_per_update", "train.round_steps")


def _has_offline_phase(spec: Spec) -> bool:
    return spec.init.offline or any(flatten(stage.settings).get("init.offline") for stage in spec.pipeline.values())


def idle_keys(spec: Spec) -> Iterator[str]:
    """Yield a message for each key without effect. None is refused, since a spec may inherit it from a preset."""
    for key, condition in unmet_conditions(spec).items():
        path, _, name = key.rpartition(".")
        section = attrgetter(path)(spec)
        if getattr(section, name) != type(section).model_fields[name].default:
            yield f"{key} has no effect here. It applies only when {condition}."


def refuse_idle_variation(specs: Sequence[Spec]) -> None:
    """Refuse a sweep or a study over a key that none of its runs reads, since it would rank equal runs."""
    if not specs or any(spec.agent.kind not in KINDS for spec in specs):  # a user's class may read any key
        return
    unmet = [unmet_conditions(spec) for spec in specs]
    for key, condition in unmet[0].items():
        values = [attrgetter(key)(spec) for spec in specs]
        if all(key in each for each in unmet) and any(value != values[0] for value in values):
            raise InputError(f"{key} is varied, but has no effect in any run. It applies only when {condition}.")


def unmet_conditions(spec: Spec) -> dict[str, str]:
    """The keys that have no effect in this spec, each with the condition under which it would have one."""
    agent, target = spec.agent, spec.agent.target.kind
    optimizers = {spec.optimizer.kind, (spec.actor_optimizer or spec.optimizer).kind}
    has_rmsprop = "rmsprop" in optimizers
    needs = {
        "network.motion_scale": (spec.env.stack > 1, "env.stack is above 1"),
        "train.burn_in": (spec.network.recurrent is not None, "network.recurrent is set"),
        "train.sequence_length": (spec.network.recurrent or agent.kind not in KINDS, "network.recurrent is set"),
        "agent.target.tau": (target == "soft", "agent.target.kind is soft"),
        "agent.target.period": (target == "hard", "agent.target.kind is hard"),
        "agent.n_step_scale": (agent.n_step > 1, "agent.n_step is above 1"),
        "agent.atoms": (agent.loss in ("c51", "quantile"), "agent.loss is c51 or quantile"),
        "agent.v_min": (agent.loss == "c51", "agent.loss is c51"),
        "agent.v_max": (agent.loss == "c51", "agent.loss is c51"),
        "agent.iqn": (agent.loss == "iqn", "agent.loss is iqn"),
        "agent.sac.target_entropy": (agent.sac.learn_temperature, "agent.sac.learn_temperature is true"),
        "network.impala": (spec.network.conv == "impala", "network.conv is impala"),
        "optimizer.betas": (optimizers != {"rmsprop"}, "optimizer.kind is adam or adamw"),
        "optimizer.centered": (has_rmsprop, "optimizer.kind is rmsprop"),
        "optimizer.decay": (has_rmsprop, "optimizer.kind is rmsprop"),
    }
    if kind := kind_of(agent.kind):
        for key in ("agent.epsilon", "agent.noise", "agent.td3", "agent.sac", "agent.ppo"):
            needs[key] = (key in kind.keys, f"agent.kind is {readers_of(key)}")
        for key in ("train.steps_per_update", "agent.loss", "agent.target.period", "agent.target.tau"):
            if kind.on_policy:
                needs[key] = (False, f"agent.kind is {names_of(lambda kind: not kind.on_policy)}")
        if kind.simulates:
            needs |= dict.fromkeys(_NOT_OF_THE_CLOSED_LOOP, (False, "agent.kind is not bptt"))
            needs |= dict.fromkeys(_OF_CLONING, (_has_offline_phase(spec), "a phase of bptt is offline"))
    return {key: condition for key, (applies, condition) in needs.items() if not applies}
