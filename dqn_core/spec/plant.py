"""The `env.plant` section of a spec: a model of a plant, and the control problem around it."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from dqn_core.errors import InputError, suggest
from dqn_core.spec.linear_models import StateSpace, TransferFunction
from dqn_core.spec.loop import Loop
from dqn_core.spec.plant_values import ParameterName, Value
from dqn_core.spec.section import COMMA_HINT, Section, leaves, reworded

_COLUMNS = ("reward", "controller", "scenario", "episode")


def _unit(value: Any) -> str:
    text = "1" if value == 1 else value.strip() if isinstance(value, str) else ""
    if not text or len(text) > 40 or not text.isprintable():
        raise ValueError(f"must be a unit, such as rad/s, in up to 40 characters on one line, but is {value!r:.60}")
    return text


Unit = Annotated[str, BeforeValidator(_unit)]


class Distribution(Section):
    min: Value | None = None
    """With `max`: the parameter is drawn uniformly between the two at each reset."""
    max: Value | None = None
    """The upper end of the range that `min` begins."""
    nominal: Value | None = None
    """With `spread` or `std`: the value that draws are centred on."""
    spread: Value | None = None
    """Draw uniformly within this fraction of `nominal`: 0.2 is ±20%."""
    std: Value | None = None
    """Draw from a normal distribution with this standard deviation."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = {key for key, value in self if value is not None}
        if given not in ({"min", "max"}, {"nominal", "spread"}, {"nominal", "std"}):
            raise ValueError("a drawn parameter is {min, max}, {nominal, spread} or {nominal, std}")
        return self


class Actuator(Section):
    min: float
    """The lowest action. Actions are in the input's own units."""
    max: float
    """The highest action."""
    rate: Value | None = None
    """The input's largest change per second."""
    delay: Value = 0.0
    """Seconds until an action reaches the plant: a whole number of samples."""
    initial: Value = 0.0
    """The input before the first action arrives."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.min >= self.max:
            raise ValueError("min must be below max")
        return self


class Sensor(Section):
    noise: Value = 0.0
    """The standard deviation of white Gaussian noise on each reading."""
    delay: Value = 0.0
    """The age of each reading, in seconds: a whole number of samples."""
    resolution: Value = 0.0
    """Readings are rounded to the nearest multiple of this, after the noise. 0 rounds nothing."""


class StepChange(Section):
    size: Value
    """What is added from `time` on."""
    time: Value = 0.0
    """When the step comes, in seconds."""


class Slope(Section):
    slope: Value
    """The change per second."""
    time: Value = 0.0
    """When the ramp begins."""
    until: Value | None = None
    """When the ramp levels off."""


class Sine(Section):
    amplitude: Value
    """Half of the swing."""
    frequency: Value
    """The frequency, in hertz."""
    phase: Value = 0.0
    """The phase, in radians."""


class Table(Section):
    times: list[float] = Field(min_length=1)
    """The times in seconds, rising. The first value holds before them, and the last after."""
    values: list[Value]
    """The value at each of `times`."""
    interpolation: Literal["linear", "hold"] = "linear"
    """`hold` keeps each value until the next time."""

    @model_validator(mode="after")
    def _is_a_function(self) -> Self:
        if len(self.times) != len(self.values):
            raise ValueError(f"has {len(self.times)} times but {len(self.values)} values")
        if any(earlier >= later for earlier, later in itertools.pairwise(self.times)):
            raise ValueError("times must rise")
        return self


class Waveform(Section):
    """A function of time: the sum of the parts that are given."""

    constant: Value = 0.0
    """A constant, to which the other parts are added. A bare number or name will do."""
    step: StepChange | None = None
    """A step."""
    ramp: Slope | None = None
    """A ramp."""
    sine: Sine | None = None
    """A sine wave."""
    table: Table | None = None
    """Values at given times."""

    @model_validator(mode="before")
    @classmethod
    def _bare_constant(cls, data: Any) -> Any:
        return {"constant": data} if isinstance(data, int | float | str) else data

    @model_serializer(mode="wrap")
    def _as_bare_constant(self, dump: Callable[[Self], Any]) -> Any:
        """Write a plain constant as a bare value, so that an override replaces it and is not merged into it."""
        return dump(self) if self.step or self.ramp or self.sine or self.table else self.constant


class TrackingError(Section):
    reference: str
    """The error is this reference minus `output`. Its integral over time is the signal `NAME_integral`."""
    output: str
    """The output that is to follow the reference."""
    integral_limit: Value | None = None
    """Keep the integral within plus and minus this, against windup."""
    integral_band: Value | None = None
    """Integrate only errors up to this size, so that a step of the reference winds nothing up."""


class Limits(Section):
    min: Value | None = None
    """The episode fails below this."""
    max: Value | None = None
    """The episode fails above this."""


class Failure(Section):
    limits: dict[str, Limits] = Field(default_factory=dict)
    """By signal, the range that its true value must stay in."""
    function: str | None = None
    """`module:function`, called as `function(signals, p)`. The episode fails when it returns true."""
    reward: Value
    """Added to the failing step's reward. Make it worse than carrying on, or the agent learns to fail early."""


class Reward(Section):
    weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """By signal. Each step's reward is minus the sum of weight × signal²."""
    function: str | None = None
    """`module:function`, called as `function(signals, p)`. Its result is added to the reward."""

    @model_validator(mode="after")
    def _is_given(self) -> Self:
        if not self.weights and not self.function:
            raise ValueError("needs weights or a function")
        return self


class Plant(Section):
    ode: str | None = None
    """`module:function`, called as `function(t, x, u, p)`. It returns dx/dt. `u` is the inputs, then the
    disturbances, and `p` has the parameters as attributes."""
    output: str | None = None
    """With `ode`: `module:function`, called likewise, which returns the outputs. Unset, outputs are states."""
    state_space: StateSpace | Annotated[str, AfterValidator(str)] | None = None
    """In place of `ode`: A, B, C and D, and Ts if they are discrete, or a `.mat` or `.npz` file that has them."""
    transfer_function: TransferFunction | list[TransferFunction] | None = None
    """In place of `ode`: a transfer function in s, or a list of them that each name an `input` and an `output`."""
    fmu: str | None = None
    """In place of `ode`: a co-simulation FMU of FMI 2 or 3. Signals and parameters have its variables' names."""
    sample_time: PositiveFloat
    """Seconds per step. Inputs and disturbances are held in between."""
    duration: PositiveFloat
    """Seconds per episode."""
    solver: Literal["lsoda", "rk4"] = "lsoda"
    """For `ode`. `lsoda` adapts its steps and suits stiff plants too. `rk4` takes fixed steps, and is faster."""
    substeps: PositiveInt | None = None
    """Steps of `rk4`, or calls of an FMU, per sample. Unset, 1, or as many as the step that an FMU declares needs."""
    tolerance: Annotated[float, Field(ge=1e-13, lt=1)] | None = None
    """The relative tolerance of `lsoda` or an FMU. Unset, 1e-6, or the FMU's own. The absolute one of `lsoda` is a
    thousandth of it."""
    compile: bool = True
    """Compile the plant if it can be. False runs its functions in Python, where a debugger can stop in them."""
    fmu_reset: Literal["new_instance", "reset"] = "new_instance"
    """How an FMU begins each episode. `reset` is faster, but fails or leaks in some FMUs."""
    parameters: dict[str, Distribution | Value] = Field(default_factory=dict)
    """By name: a number, or a distribution to draw from at each reset. `env.kwargs` replaces them by name."""
    states: dict[str, Value | None] = Field(default_factory=dict)
    """The initial value of each, in the order of `x`. A list of names starts them at 0, or as an FMU does."""
    inputs: dict[str, Actuator] = Field(min_length=1)
    """What the controller sets, in the order of the action."""
    outputs: dict[str, Sensor] = Field(default_factory=dict)
    """What the controller measures. A list of names will do. Unset, every state."""
    reference_signals: dict[str, Waveform] = Field(default_factory=dict, alias="references")
    """What the outputs are to follow, by name."""
    disturbances: dict[str, Waveform] = Field(default_factory=dict)
    """The model's further inputs, which the controller does not set."""
    errors: dict[str, TrackingError] = Field(default_factory=dict)
    """Differences between a reference and an output, by name."""
    observe: Annotated[list[str], Field(min_length=1)] | None = None
    """The signals of the observation, in order. Unset, the outputs, the references and the errors."""
    fail: Failure | None = None
    """When an episode ends early."""
    reward: Reward
    """The reward of each step."""
    operating_point: dict[str, Value] = Field(default_factory=dict)
    """States, inputs and disturbances at which LQR linearises the plant. Others take their initial values."""
    units: dict[str, Unit] = Field(default_factory=dict)
    """By signal, such as `{speed: rad/s}`: for plots, the C header and the check of a log. Nothing is converted."""
    _loops: tuple[Loop, ...] = PrivateAttr(())
    _peak_signals: tuple[str, ...] = PrivateAttr(())

    @field_validator("states", "outputs", mode="before")
    @classmethod
    def _bare_names(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, list):
            return value
        if not all(isinstance(name, str) for name in value) or len(set(value)) < len(value):
            raise ValueError("must be a mapping, or a list of different names")
        return {name: None if info.field_name == "states" else {} for name in value}

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        self._check_model()
        self._check_signals()
        self._check_parameters()
        return self

    def _check_model(self) -> None:
        if sum(bool(model) for model in (self.ode, self.state_space, self.transfer_function, self.fmu)) != 1:
            raise ValueError(
                "needs exactly one model: ode, state_space, transfer_function or fmu. Set the others to null"
            )
        if self.ode and not self.states:
            raise ValueError("an ode needs states, the names of the elements of x")
        if self.output and not (self.ode and self.outputs):
            raise ValueError("output needs an ode, and outputs to name what it returns")
        if not self.sensors:
            raise ValueError("needs outputs, the names of what is measured")
        if self.ode and not self.output:
            _check_known("outputs", self.outputs, self.states, "state, and there is no output function")
        if self.duration < self.sample_time:
            raise ValueError("duration must be at least sample_time")
        if self.transfer_function:
            self._check_transfer_functions()

    def _check_transfer_functions(self) -> None:
        if self.states:
            raise ValueError("states: a transfer function has none to name, and starts at rest. Name its outputs")
        entries, sources = self.transfer_functions, [*self.inputs, *self.disturbances]
        for key, known, defaults in (("input", sources, self.inputs), ("output", self.outputs, self.outputs)):
            named = [getattr(entry, key) for entry in entries]
            _check_known(f"transfer_function.{key}", list(filter(None, named)), known, key)
            if None in named and len(defaults) > 1:
                raise ValueError(f"transfer_function: with several {key}s, give a list whose entries name their {key}")
            if None not in named and (left := [name for name in known if name not in named]):
                raise ValueError(f"transfer_function: no entry has the {key} '{left[0]}'")

    def _check_signals(self) -> None:
        names = [*self.signal_names, *self.changes]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two signals are named '{twice}'")
        if taken := next((name for name in names if name in _COLUMNS), None):
            raise ValueError(f"no signal can be named '{taken}', which is another column of the files of signals")
        for name, error in self.errors.items():
            _check_known(f"errors.{name}.reference", [error.reference], self.reference_signals, "reference")
            _check_known(f"errors.{name}.output", [error.output], self.sensors, "output")
        _check_known("observe", self.observe or (), self.signal_names, "signal")
        _check_known("reward.weights", self.reward.weights, names, "signal")
        _check_known("fail.limits", self.fail.limits if self.fail else (), names, "signal")
        settable = [*self.states, *self.inputs, *self.disturbances]
        _check_known("operating_point", self.operating_point, settable, "state, input or disturbance")
        _check_known("units", self.units, names, "signal")
        if self.units.get("time", "s") not in ("s", "sec", "second", "seconds"):
            raise ValueError("units.time: a plant's time is always in seconds")

    def _check_parameters(self) -> None:
        for key, name in parameter_names(self):
            if name not in self.parameters:
                hint = COMMA_HINT if "," in name else suggest(name, self.parameters)
                raise ValueError(f"{key}: '{name}' is neither a number nor a parameter.{hint}")
        for name in self.parameters:
            self._depends_on(name, ())

    def _depends_on(self, name: str, chain: tuple[str, ...]) -> None:
        if name in chain:
            raise ValueError(f"parameters depend on each other in a circle: {' → '.join((*chain, name))}")
        for _, other in parameter_names(self.parameters[name]):
            self._depends_on(other, (*chain, name))

    def with_parameters(self, kwargs: Mapping[str, Any]) -> "Plant":
        """The plant with the parameters that `env.kwargs` replaces."""
        for name in kwargs:
            if name not in self.parameters:
                raise InputError(
                    f"env.kwargs: '{name}' is not in env.plant.parameters.{suggest(name, self.parameters)}"
                )
        try:
            plant = self.model_validate(self.model_dump(mode="json") | {"parameters": self.parameters | dict(kwargs)})
        except ValidationError as error:
            problem = next(problem for problem in error.errors() if problem["type"] != "model_type")
            key = ".".join(map(str, ("env.kwargs", *problem["loc"][1:2])))
            raise InputError(f"{key}: {reworded(problem['msg'])}") from None
        return plant.with_loops(self.loops).with_peaks(self.peak_signals)

    def with_loops(self, loops: tuple[Loop, ...]) -> Self:
        """The plant under the loops of the spec's `controller`, whose terms then end its observation."""
        plant = self.model_copy()
        plant._loops = loops
        return plant

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self._loops

    def with_peaks(self, signals: tuple[str, ...]) -> Self:
        """The plant as a trial plays it, which keeps the extremes that these signals reach between samples."""
        plant = self.model_copy()
        plant._peak_signals = signals
        return plant

    @property
    def peak_signals(self) -> tuple[str, ...]:
        return self._peak_signals

    @property
    def is_watched(self) -> bool:
        """Whether the plant's signals are read between samples too."""
        return bool(self.fail or self._peak_signals)

    @property
    def name(self) -> str:
        """What to call the simulator."""
        if file := next(iter(self.files.values()), None):
            return PurePath(file).name
        return self.ode or ("state_space" if self.state_space else "transfer_function")

    @property
    def transfer_functions(self) -> list[TransferFunction]:
        """The entries of `transfer_function`, whether it is one or a list."""
        given = self.transfer_function or []
        return given if isinstance(given, list) else [given]

    @property
    def references(self) -> list[str]:
        """The user's functions, each as `module:name`."""
        return [
            name for name in (self.ode, self.output, self.reward.function, self.fail and self.fail.function) if name
        ]

    @property
    def files(self) -> dict[str, str]:
        """The model's file, by its key."""
        return {key: path for key in ("state_space", "fmu") if isinstance(path := getattr(self, key), str) and path}

    @property
    def steps(self) -> int:
        """The length of an episode that does not fail."""
        return math.ceil(round(self.duration / self.sample_time, 6))

    @property
    def sensors(self) -> dict[str, Sensor]:
        return self.outputs or dict.fromkeys(self.states, Sensor())

    @property
    def integrals(self) -> dict[str, str]:
        """The name of each error's integral, and that of the error."""
        return {f"{name}_integral": name for name in self.errors}

    @property
    def changes(self) -> dict[str, str]:
        """The name under which a reward finds an action's change since the last step, and that of the input."""
        return {f"{name}_change": name for name in self.inputs}

    @property
    def signal_names(self) -> list[str]:
        of_model = [*(self.states | self.sensors), *self.inputs, *self.disturbances]
        return ["time", *of_model, *self.reference_signals, *self.errors, *self.integrals]

    @property
    def observed(self) -> list[str]:
        return [*(self.observe or [*self.sensors, *self.reference_signals, *self.errors]), *self.pid_terms]

    @property
    def pid_terms(self) -> list[str]:
        return [term for loop in self.loops for term in loop.terms]

    @property
    def measured(self) -> list[str]:
        """What a controller is given at each sample: outputs, references, then the other signals that it observes."""
        derived = {*self.errors, *self.integrals, *self.inputs}
        others = [name for name in self.observe or () if name not in derived]
        return list(dict.fromkeys([*self.sensors, *self.reference_signals, *others]))

    def unit_of(self, signal: str) -> str | None:
        """The unit that `units` gives a signal, or else the one that follows from a signal that it is made from."""
        if signal in self.units or signal == "time":
            return self.units.get(signal, "s")
        if signal in self.integrals:
            return (unit := self.unit_of(self.integrals[signal])) and f"({unit})*s"
        alike = [self.changes.get(signal)]
        for name, error in self.errors.items():
            if signal in (related := (error.output, error.reference, name)):
                alike += related
        return next((self.units[name] for name in alike if name in self.units), None)

    def require_interface_of(self, trained: "Plant | None") -> None:
        """Refuse a plant whose observations or actions mean something else, which equal spaces do not show."""
        if trained and (self.observed, list(self.inputs)) != (trained.observed, list(trained.inputs)):
            raise InputError(
                f"env.plant observes {self.observed} and sets {list(self.inputs)}, but the policy observes "
                f"{trained.observed} and sets {list(trained.inputs)}."
            )

    @property
    def named_parameters(self) -> set[str]:
        """The parameters that stand for a number somewhere in this section."""
        return {name for _, name in parameter_names(self)}


def _check_known(key: str, names: Collection[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{key}: '{name}' is no {kind}.{suggest(name, known)}")


def parameter_names(value: Any) -> list[tuple[str, str]]:
    """Each dotted key below `value` that names a parameter, and that parameter."""
    return [(key, leaf.bare) for key, leaf in leaves(value) if isinstance(leaf, ParameterName)]
