"""Whether a plant can be learned through, and the defaults that follow from it."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from dqn_core.control.plants.probing import dead_time, plant_of, why_no_gradient
from dqn_core.errors import InputError
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.merging import flatten, is_stated
from dqn_core.spec.rules import Until
from dqn_core.spec.stage_specs import about_stage, phase_specs

logger = logging.getLogger(__name__)

_HORIZONS_IN_ALL = 60_000  # steps, so that most plants take about as long
_FEWEST_ROUNDS, _MOST_ROUNDS = 150, 500
_IDLE_ROUNDS = 10  # of a PID that has nothing to learn
_TOO_FEW_ROUNDS = 120
_DEEPEST_STACK = 6
_LOGGED_POINTS = 100


def suits_bptt(spec: Spec, written: Mapping[str, Any]) -> bool:
    """Whether `bptt` is the algorithm for a spec that names none. If a plant stands in the way, a notice says how."""
    phases = [flatten(stage.settings) for stage in spec.pipeline.values() if stage.is_phase]
    is_online = any(not settings.get("init.offline", spec.init.offline) for settings in phases)
    of_others = set(KINDS["sac"].keys) - set(KINDS["bptt"].keys)
    if not spec.env.plant or not is_online or any(is_stated(written, key) for key in of_others):
        return False
    if cause := "the plant has wrappers" if spec.env.wrappers else why_no_gradient(spec.env):
        logger.info("The algorithm is sac and not bptt, since %s.", cause)
    return not cause


def defaults_from_plant(spec: Spec, written: Mapping[str, Any], count: int) -> dict[str, Any]:
    """What the controller sees, and how long it trains, by dotted key. `count` is the default of `env.count`."""
    plant, phases = plant_of(spec.env), spec.graph.phases
    frames = max(2, math.ceil(len(plant.states) / len(plant.sensors))) + dead_time(plant)
    values: dict[str, Any] = {
        "env.plant.observe": [*plant.sensors, *plant.reference_signals, *plant.errors, *plant.integrals, *plant.inputs],
        "env.stack": min(frames, _DEEPEST_STACK),
    }
    count = spec.env.count if is_stated(written, "env.count") else count
    rounds = min(max(_HORIZONS_IN_ALL // spec.env.horizon, _FEWEST_ROUNDS), _MOST_ROUNDS)
    usual = (rounds if spec.has_weights_to_learn else _IDLE_ROUNDS) * count * spec.env.horizon
    # Where `stop.steps` is unstated, a checked spec has given a last phase without `until` a length of its own.
    rules = {
        name: spec.pipeline[name].until if is_stated(written, f"pipeline.{name}.until") else None for name in phases
    }
    length, is_open_ended = sum((until or Until()).steps or usual for until in rules.values()), not rules[phases[-1]]
    if is_stated(written, "stop.steps"):
        limit = spec.stop.steps or length
        length = limit if is_open_ended else min(limit, length)
    elif is_open_ended:
        values["stop.steps" if len(phases) == 1 else f"pipeline.{phases[-1]}.until.steps"] = usual
    values |= {"optimizer.lr_scale.steps": length, "train.log_every": max(length // _LOGGED_POINTS, 1)}
    # The last policy is the best, so it takes a rule on the score to make earlier evaluations worth their time.
    watches_score = any(each and each.eval_return is not None for each in (spec.stop, spec.save, *rules.values()))
    return values if watches_score else values | {"train.epoch_steps": length}


def check_closed_loop(spec: Spec) -> list[str]:
    """Refuse a phase whose plant cannot be learned through, and return any warnings."""
    phases = {name: phase for name, phase in phase_specs(spec).items() if phase.simulates}
    checked: list[EnvSpec] = []
    for name, phase in phases.items():
        if phase.env not in checked and (cause := why_no_gradient(phase.env)):
            with about_stage(name):
                raise InputError(
                    f"{spec.agent.kind} follows the gradient of the reward, but {cause}. Use agent.kind sac."
                )
        checked.append(phase.env)
    steps = max((phase.round_steps for phase in phases.values()), default=0)
    if spec.has_weights_to_learn and spec.max_steps and spec.max_steps < _TOO_FEW_ROUNDS * steps:
        return [
            f"{spec.agent.kind} takes {steps:,} steps for one update, so {spec.max_steps:,} steps are too few to learn "
            "much. Its steps are cheap: leave the length unset, or raise it a hundredfold."
        ]
    return []
