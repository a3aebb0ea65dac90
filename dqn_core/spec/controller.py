"""The `controller` section of a spec: PID loops on a plant, and how much the network may add to them."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Discriminator, NonNegativeFloat, Tag, model_validator

from dqn_core.errors import suggest
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.loop import Loop
from dqn_core.spec.plant import Plant
from dqn_core.spec.section import Probability, Section


class Gains(Section):
    """The parallel form: `kp + ki / s + kd s / (tf s + 1)`."""

    signal: str | None = None
    """The measured signal that is to follow `reference`, in place of an `error`."""
    reference: float | str | None = None
    """With `signal`: a reference, or a number. Unset, 0."""
    kp: float = 0.0
    """The proportional gain, on the reference minus the signal."""
    ki: float = 0.0
    """The integral gain. The integral stands still while a limit holds the input back."""
    kd: float = 0.0
    """The derivative gain. It acts on the signal alone, so a step of the reference gives no kick."""
    tf: NonNegativeFloat | None = None
    """The time constant of the derivative's filter. Unset, a tenth of `kd / kp`."""

    @property
    def has_gains(self) -> bool:
        return bool(self.kp or self.ki or self.kd)

    def loop(self, name: str, signal: str, reference: float | str) -> Loop:
        """These gains as the loop that sets the input `name`."""
        usual = abs(self.kd / self.kp) / 10 if self.kp else 0.0
        return Loop(name, signal, reference, self.kp, self.ki, self.kd, usual if self.tf is None else self.tf)


class LoopSpec(Gains):
    error: str | None = None
    """The entry of `env.plant.errors` that the loop drives to 0. Unset, the plant's only one."""

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if self.error and (self.signal or self.reference is not None):
            raise ValueError("takes an error, or a signal and its reference, but not both")
        if self.reference is not None and not self.signal:
            raise ValueError("reference needs signal, the name of what is to follow it")
        return self


def _count(given: Any) -> str:
    return "[several]" if isinstance(given, list) else "[one]"


LoopsByInput = dict[
    str,
    Annotated[Annotated[LoopSpec, Tag("[one]")] | Annotated[list[LoopSpec], Tag("[several]")], Discriminator(_count)]
    | None,
]
"""Each input's loop, or a list of loops whose outputs add up. Null removes one that was inherited."""


class ControllerSpec(Section):
    pid: LoopsByInput
    """By input of the plant: a loop, such as `{error: e1, kp: 2, ki: 0.1}`, or a list of loops that add up."""
    tune: bool = False
    """Train the gains too. Each keeps its sign, and one of 0 stays 0."""
    authority: Probability = 0.1
    """The network adds at most this share of each input's range. 0 is the PID alone."""

    def attach_to(self, env: EnvSpec) -> EnvSpec:
        """The simulator whose observations end with these loops' terms. Raise ValueError if the two do not fit."""
        if not (plant := env.plant):
            raise ValueError("controller needs an env.plant, whose inputs and errors its loops name")
        if env.wrappers:
            raise ValueError("controller cannot have env.wrappers, which may change what its loops read and set")
        loops = wire_loops(self.pid, plant, "controller.pid")
        if not loops:
            raise ValueError("controller.pid needs a loop, such as {voltage: {error: error, kp: 2, ki: 0.1}}")
        if bare := next((loop for loop in loops if not loop.has_gains), None):
            raise ValueError(
                f"controller.pid.{bare.input} needs its gains, such as {{kp: 2, ki: 0.5}}. To have them tuned, run "
                "`dqnflow simulate SPEC --baseline pid` without the section controller"
            )
        return env.model_copy(update={"plant": plant.with_loops(loops)})


def wire_loops(given: LoopsByInput, plant: Plant, key: str) -> tuple[Loop, ...]:
    """Look up the signals of each loop, or raise a ValueError that names the key at fault."""
    loops: list[Loop] = []
    for name, entry in given.items():
        if name not in plant.inputs and entry is not None:
            raise ValueError(f"{key}: '{name}' is no input of the plant.{suggest(name, plant.inputs)}")
        for spec in entry if isinstance(entry, list) else [entry] if entry else []:
            loop = spec.loop(name, *_target(spec, plant, f"{key}.{name}"))
            if any(other[:2] == loop[:2] for other in loops):
                raise ValueError(f"{key}.{name} has two loops on '{loop.signal}'. Add their gains up in one")
            loops.append(loop)
    return tuple(loops)


def _target(spec: LoopSpec, plant: Plant, key: str) -> tuple[str, float | str]:
    """A loop's signal and reference."""
    if spec.signal:
        if spec.signal not in plant.measured:
            raise ValueError(f"{key}.signal: '{spec.signal}' is not measured.{suggest(spec.signal, plant.measured)}")
        if isinstance(spec.reference, str) and spec.reference not in plant.measured:
            hint = suggest(spec.reference, plant.measured)
            raise ValueError(f"{key}.reference: '{spec.reference}' is neither a number nor a reference.{hint}")
        return spec.signal, spec.reference or 0.0
    if not spec.error and len(plant.errors) != 1:
        choices = f"error, one of {', '.join(plant.errors)}" if plant.errors else "signal and reference"
        raise ValueError(f"{key} needs its {choices}")
    name = spec.error or next(iter(plant.errors))
    if name not in plant.errors:
        raise ValueError(f"{key}.error: '{name}' is not in env.plant.errors.{suggest(name, plant.errors)}")
    return plant.errors[name].output, plant.errors[name].reference


def loops_as_written(loops: tuple[Loop, ...], errors: Mapping[str, Any]) -> dict[str, Any]:
    """Loops as a spec's `controller.pid` or a baseline's `loops` takes them. `errors` are the plant's."""
    names = {(error.output, error.reference): name for name, error in errors.items()}
    written: dict[str, list[dict[str, Any]]] = {}
    for loop in loops:
        error = names.get((loop.signal, loop.reference))
        target = {"error": error} if error else {"signal": loop.signal, "reference": loop.reference}
        gains = {"kp": loop.kp, "ki": loop.ki} | ({"kd": loop.kd, "tf": loop.tf} if loop.kd else {})
        written.setdefault(loop.input, []).append(target | gains)
    return {name: entries if len(entries) > 1 else entries[0] for name, entries in written.items()}
