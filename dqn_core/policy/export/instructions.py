"""What the caller of an export must compute around it, as lines of text for its header or its description.

An indented line is a formula or an item of a list. Any other is a paragraph.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from dqn_core.control.plants.arithmetic import clip
from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.control.plants.fmu import read_fmu
from dqn_core.control.plants.parameters import Parameters
from dqn_core.envs.actor import MEMORY
from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.model import Spec
from dqn_core.spec.plant import Plant
from dqn_core.spec.stage_specs import distinct_specs


def instructions(spec: Spec) -> list[str]:
    """What the caller of a graph must do, since that keeps no state."""
    env = spec.env
    lines = [*(_ControlLoop(env.plant, env).lines() if env.plant else ()), *_around(spec)]
    if env.stack > 1:
        lines.append(
            f"The policy takes the last {env.stack} observations, oldest first. At "
            "each start, fill them all with the first one. After that, drop the oldest and append the new one."
        )
    if spec.network.recurrent:
        lines.append(
            f"The policy is recurrent. It takes a {MEMORY} after the observation, and returns the next one after the "
            "action. At each start, pass zeros. After that, pass the one that the last call returned."
        )
    return lines


def controller_notes(spec: Spec) -> list[str]:
    """What is left to the caller of C, an FMU or MATLAB, which keep their own state.

    Wrappers would lie between a plant's conditioning and the network, so with them the caller computes both.
    """
    if not spec.env.plant:
        return _around(spec)
    loop = _ControlLoop(spec.env.plant, spec.env)
    return [*(loop.lines() if spec.env.wrappers else loop.hardware()), *_around(spec)]


def _around(spec: Spec) -> list[str]:
    others = [f"Stage '{name}' used other values than these: {values}." for name, values in _departures(spec)]
    return [*others, *_simulator(spec.env)]


def require_one_controller(spec: Spec) -> None:
    """Refuse a spec whose stages would train or test another controller than the one that its export describes."""
    for name, values in _departures(spec):
        raise InputError(
            f"stage '{name}' has {values}, unlike env.plant. The code that calls an export computes with these, so "
            "every stage needs the same. Set them in env.plant alone."
        )


def number(value: float) -> str:
    return f"{value:.15g}"


def with_unit(plant: Plant, signal: str) -> str:
    return f"{signal} [{unit}]" if (unit := plant.unit_of(signal)) else signal


class _ControlLoop:
    """The instruments of `dqn_core.control.plants.conditioning`, in words and with a plant's nominal numbers."""

    def __init__(self, plant: Plant, env: EnvSpec) -> None:
        limits = conditioning_of(plant).inputs if plant.loops else ()
        self._biases = {name: number(each.initial) for name, each in zip(plant.inputs, limits, strict=False)}
        """A PID's output at rest, which `env.kwargs` do not move."""
        self._plant = plant = plant.with_parameters(env.kwargs)
        self._nominal, self._is_wrapped = Parameters(plant.parameters), bool(env.wrappers)
        self._integrals = {name: error for name, error in plant.integrals.items() if name in plant.observed}
        self._errors = {
            name: error for name, error in plant.errors.items() if name in (*plant.observed, *self._integrals.values())
        }
        self._period = number(plant.sample_time)

    def settings(self) -> dict[str, str]:
        """The values that the controller itself computes with, by their keys under `env.plant`."""
        plant, found = self._plant, {"sample_time": self._period}
        for name, error in self._errors.items():
            found[f"errors.{name}"] = f"{error.reference} - {error.output}"
        for name in self._integrals.values():
            for key in ("integral_band", "integral_limit"):
                value = getattr(plant.errors[name], key)
                found[f"errors.{name}.{key}"] = "null" if value is None else number(self._nominal[value])
        found |= {f"inputs.{name}.initial": bias for name, bias in self._biases.items()}
        return found | {
            f"inputs.{name}.initial": self._initial(name) for name in plant.inputs if name in plant.observed
        }

    def lines(self) -> Iterator[str]:
        plant = self._plant
        yield f"Call the policy once every {self._period} seconds, the sample time that it was trained with."
        yield "It keeps no state, so your code must. Before the first sample, and whenever the loop starts again, set:"
        yield from (f"  {line}" for line in self._start())
        yield "At each sample, in this order:"
        steps = {
            "Read these signals.": list(self._readings()),
            "Work out the errors.": [f"{name} = {e.reference} - {e.output}" for name, e in self._errors.items()],
            "Work out the terms of the PID, whose gains are in the policy.": list(self._pid_terms()),
            "Call the policy, with the values as they are now.": [
                f"observation = [{', '.join(plant.observed)}]"
                + ("  (before the wrappers)" if self._is_wrapped else ""),
                f"[{', '.join(plant.inputs)}] = action" + ("  (after the wrappers)" if self._is_wrapped else ""),
            ],
            "Only then update these, for the next sample.": list(self._updates()),
            "Set the actuators, and hold them until the next sample.": list(self._actuators()),
        }
        for index, (title, formulas) in enumerate((step for step in steps.items() if step[1]), 1):
            yield f"  {index}. {title}"
            yield from (f"     {formula}" for formula in formulas)
        yield from self._delay_note()

    def hardware(self) -> Iterator[str]:
        """What the trials assumed of the hardware around the whole controller."""
        plant = self._plant
        yield f"Call it once every {self._period} seconds, and hold the action until the next sample."
        for name, actuator in plant.inputs.items():
            if actuator.rate is not None and self._nominal.is_drawn(actuator.rate):
                yield f"The rate of {name} was drawn for each episode, so it is left to the actuator."
        if types := _input_types(plant):
            yield "The plant's FMU took these inputs as whole numbers, so round them likewise:"
            yield from (f"  actuator({name}) = {_rounded(name, kind)}" for name, kind in types.items())
        yield from self._delay_note()

    def _delay_note(self) -> Iterator[str]:
        if delays := list(self._delays()):
            yield (
                "It was trained and tested with these delays, which stand for those of your hardware. "
                "Add in your code only what the hardware lacks:"
            )
            yield from (f"  {line}" for line in delays)

    def _start(self) -> Iterator[str]:
        plant = self._plant
        yield from (f"{name} = 0" for name in self._integrals)
        yield from (f"{name} = 0" for loop in plant.loops for name in loop.terms[1:])
        if "time" in plant.observed:
            yield "time = 0"
        for name, actuator in plant.inputs.items():
            for each in [name, f"limited({name})"] if actuator.rate is not None else [name]:
                yield f"{each} = {self._initial(name)}{self._source(initial=actuator.initial)}"

    def _readings(self) -> Iterator[str]:
        plant = self._plant
        computed = {"time", *plant.inputs, *plant.errors, *plant.integrals, *plant.pid_terms}
        for_errors = [name for error in self._errors.values() for name in (error.reference, error.output)]
        for_errors += [name for loop in plant.loops for name in (loop.reference, loop.signal) if isinstance(name, str)]
        for name in dict.fromkeys(name for name in (*plant.observed, *for_errors) if name not in computed):
            if name in plant.sensors:
                meaning = "as measured, with no filter"
            elif name in plant.reference_signals:
                meaning = "the reference"
            else:
                meaning = "no output of the plant; training saw its true value, so measure or estimate it"
            yield f"{with_unit(plant, name)}: {meaning}"

    def _pid_terms(self) -> Iterator[str]:
        for loop in self._plant.loops:
            (error, _, derivative), tf = loop.terms, number(loop.tf)
            change = f"({loop.signal} - previous({loop.signal}))"
            yield f"{error} = {loop.reference} - {loop.signal}"
            yield f"if not first: {derivative} = ({tf} * {derivative} - {change}) / ({tf} + {self._period})"

    def _updates(self) -> Iterator[str]:
        for loop in (loop for loop in self._plant.loops if loop.ki):
            (error, integral, _), (rising, falling) = loop.terms, "><" if loop.ki > 0 else "<>"
            yield (
                f"{integral} = {integral} + {self._period} * {error}, unless {error} {rising} 0 and a limit or a rate "
                f"keeps {loop.input} from rising, or {error} {falling} 0 and one keeps it from falling"
            )
        for name, error in self._integrals.items():
            band, limit = self._plant.errors[error].integral_band, self._plant.errors[error].integral_limit
            total = f"{name} + {self._period} * {error}"
            if limit is not None:
                total = f"clip({total}, -{number(self._nominal[limit])}, {number(self._nominal[limit])})"
            condition = "" if band is None else f"if abs({error}) <= {number(self._nominal[band])}: "
            yield f"{condition}{name} = {total}{self._source(integral_band=band, integral_limit=limit)}"
        if "time" in self._plant.observed:
            yield f"time = time + {self._period}"

    def _actuators(self) -> Iterator[str]:
        types = _input_types(self._plant)
        for name, actuator in self._plant.inputs.items():
            value = name
            if self._is_wrapped:
                yield f"{name} = clip({name}, {number(actuator.min)}, {number(actuator.max)})"
            if actuator.rate is not None:
                value, step = f"limited({name})", f"{number(self._nominal[actuator.rate])} * {self._period}"
                yield f"{value} = clip({name}, {value} - {step}, {value} + {step})" + self._source(rate=actuator.rate)
            yield f"actuator({name}) = {_rounded(value, types[name]) if name in types else value}"

    def _delays(self) -> Iterator[str]:
        plant = self._plant
        for name, instrument in (plant.inputs | plant.sensors).items():
            if samples := round(self._nominal[instrument.delay] / plant.sample_time):
                late = f"{samples} sample{'s' * (samples > 1)} late ({number(samples * plant.sample_time)} s)"
                if name in plant.inputs:
                    rule = f"actuator({name}) reaches the plant {late}, and is {self._initial(name)} until then"
                else:
                    rule = f"{name} is read {late}, and its first value repeats until then"
                yield rule + self._source(delay=instrument.delay)

    def _initial(self, name: str) -> str:
        actuator = self._plant.inputs[name]
        return number(clip(self._nominal[actuator.initial], actuator.min, actuator.max))

    def _source(self, **values: float | str | None) -> str:
        """A remark that names the keys of the spec behind a formula."""
        keys = [
            f"{key}: the middle of what training drew" if self._nominal.is_drawn(value) else key
            for key, value in values.items()
            if value is not None
        ]
        return f"  ({', '.join(keys)})" if keys else ""


def _rounded(value: str, fmi_type: str) -> str:
    if not fmi_type:
        return f"{value}  (rounded if it is a Boolean or an integer in the FMU, which this export could not read)"
    return f"({value} > 0.5)" if fmi_type == "Boolean" else f"round({value})"


def _input_types(plant: Plant) -> dict[str, str]:
    """The FMI type of each input that is no real number, and so is rounded. A type is "" if the FMU cannot be read."""
    if not plant.fmu:
        return {}
    try:
        variables = read_fmu(plant).variables
    except InputError:  # an export can be written where its simulator cannot be built
        return dict.fromkeys(plant.inputs, "")
    return {name: each.variable.type for name in plant.inputs if (each := variables.find(name)) and not each.is_real}


def _departures(spec: Spec) -> Iterator[tuple[str, str]]:
    """Each stage that never plays the spec's own controller, and the values that it has instead."""
    if not spec.env.plant:
        return
    ours, variants = _ControlLoop(spec.env.plant, spec.env).settings(), dict[str, list[EnvSpec]]()
    for name, found in distinct_specs(spec):
        if not spec.pipeline[name].is_users:
            variants.setdefault(name, []).append(found.env)
    for name, envs in variants.items():
        theirs = [_ControlLoop(env.plant, env).settings() for env in envs if env.plant]
        if theirs and ours not in theirs:
            yield name, ", ".join(f"{key} = {value}" for key, value in theirs[0].items() if ours.get(key) != value)


def _simulator(env: EnvSpec) -> Iterator[str]:
    """Wrappers and Atari's frame skip, which lie between a simulator and its policy but are in no export."""
    spaces = frame_skip = None
    if env.name and (env.wrappers or env.pixels or "obs_type" in env.kwargs):
        with suppress(InputError):  # an export can be written where its simulator cannot be built
            factory = EnvFactory(env.model_copy(update={"wrappers": [], "leave_out": [], "action_mask": False}))
            with factory.opened(raw=True) as bare:
                spaces = " ".join(f"{bare.observation_space} and takes {bare.action_space}".split())
            frame_skip = factory.frame_skip
    if frame_skip:
        pools = env.atari.max_pool and frame_skip > 1 and env.kwargs.get("obs_type") != "ram"
        yield f"Repeat each action for {frame_skip} frames{', and observe the maximum of the last two' * pools}."
        if env.atari.fire:
            yield "If the game has FIRE, hold it for as many frames when a game starts, and after a lost life."
    if env.wrappers:
        yield (
            f"The policy was trained through these wrappers of '{env.name}', which are NOT in this export. Your code "
            "must do what each does: to an observation from the first to the last, and to an action from the last to "
            "the first."
        )
        for wrapper in env.wrappers:
            arguments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in wrapper.kwargs.items())
            yield f"  {wrapper.name}({', '.join(arguments)})"
        if spaces:
            yield f"Without them, the simulator gives {spaces}."
