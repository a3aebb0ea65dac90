"""A plant's model with its actuators, sensors, references and reward, as a Gymnasium environment."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from dqn_core.control.plants.fmu import fmu_builder
from dqn_core.control.plants.instruments import Integrator, SimulatedActuator, SimulatedSensor, tracking_errors
from dqn_core.control.plants.model import Matrices, PlantModel, SolverPoint
from dqn_core.control.plants.ode import ode_builder
from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.control.plants.rendering import EpisodeRenderer
from dqn_core.control.plants.scorer import Scorer
from dqn_core.control.plants.state_space import state_space_builder
from dqn_core.control.plants.transfer_function import transfer_function_builder
from dqn_core.control.plants.unused import refuse_unused_parameters
from dqn_core.control.plants.waveforms import value_at
from dqn_core.errors import InputError, SimulatorError
from dqn_core.spec.plant import Plant


def model_builder(plant: Plant) -> Callable[[], PlantModel]:
    """Find a plant's dynamics, of whichever kind they are. The result builds a model."""
    if plant.transfer_function:
        return transfer_function_builder(plant)
    return (ode_builder if plant.ode else fmu_builder if plant.fmu else state_space_builder)(plant)


def plant_builder(plant: Plant, kwargs: Mapping[str, Any]) -> Callable[[bool], gym.Env[Any, Any]]:
    """Find a plant's functions and check its files, once. The result takes whether to render, and builds a
    simulator."""
    declared, plant = plant, plant.with_parameters(kwargs)
    build_model = model_builder(plant)
    scorer = Scorer(plant)
    if not plant.references:  # with functions, only `check_new_plant` asks this, so that stored runs still open
        refuse_unused_parameters(plant, plant.parameters.keys() - declared.named_parameters)
    return lambda render: PlantEnv(plant, build_model, scorer, render)


class PlantEnv(gym.Env[np.ndarray, np.ndarray]):
    """A plant as a simulator, whose action is the inputs in their own units.

    `info["signals"]` has every signal's true value, and `info["measured"]` what a controller may read.
    """

    _actuators: dict[str, SimulatedActuator]
    _sensors: dict[str, SimulatedSensor]
    _time: float
    _asked: dict[str, float]
    _signals: dict[str, float]

    def __init__(self, plant: Plant, build_model: Callable[[], PlantModel], scorer: Scorer, render: bool) -> None:
        self.plant, self._build_model, self._scorer = plant, build_model, scorer
        self.sample_time = plant.sample_time
        self.input_names, self.output_names = list(plant.inputs), list(plant.sensors)
        self._observed, self._integrals = plant.observed, plant.integrals
        low, high = np.array([(actuator.min, actuator.max) for actuator in plant.inputs.values()], np.float32).T
        self.action_space = Box(low, high)
        self.observation_space = Box(-np.inf, np.inf, (len(self._observed),))
        self.metadata = {"render_modes": ["rgb_array"]}
        self.render_mode = "rgb_array" if render else None
        self._renderer = EpisodeRenderer(plant) if render else None
        self._last_step, self._changes = plant.steps, plant.changes
        self._set_up(Parameters(plant.parameters), np.random.default_rng(0))
        self.input_delays = [actuator.delay.samples for actuator in self._actuators.values()]
        self.output_delays = [sensor.delay.samples for sensor in self._sensors.values()]
        self._model = build_model()
        self.state_names, self.delay_states = self._model.state_names, list(self._model.delay_states)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # Noise has a stream of its own, so that an episode's length changes nothing about the next one.
        noise = np.random.default_rng(self.np_random.integers(2**63))
        self._set_up(Parameters(self.plant.parameters, self.np_random), noise)
        u = self._held_inputs()
        self._model.start(self._initial_states(self._p), u, self._p)
        if self._renderer:
            self._renderer.clear()
        self._asked = self.asked_inputs()
        observation, info = self._sample(u)
        return observation, info | {"parameters": dict(self._p.values)}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        actuators = self._actuators
        for actuator, value in zip(actuators.values(), np.ravel(action).tolist(), strict=True):
            actuator.set(float(value))
        u = self._held_inputs()
        passed = self._model.advance(self._time, u)
        before = self._signals
        self._steps += 1
        # Rounded, so that a step at 0.3 s comes at the third sample of 0.1 s, however the product falls.
        self._time = round(self._steps * self.sample_time, 12)
        observation, info = self._sample(u)
        last, self._asked = self._asked, self.asked_inputs()
        asked = self._asked | {change: self._asked[name] - last[name] for change, name in self._changes.items()}
        scorer, p, signals = self._scorer, self._p, Named(**info["signals"] | asked)
        failed = any(scorer.fails(self._signals_between(before | asked, point), p) for point in passed)
        reward, failed = scorer.reward(signals, p), failed or scorer.fails(signals, p)
        if failed and self.plant.fail:
            reward += p[self.plant.fail.reward]
        return observation, reward, failed, self._steps >= self._last_step, info

    def render(self) -> Any:
        return self._renderer.draw() if self._renderer else None

    def close(self) -> None:
        self._model.close()

    def asked_inputs(self) -> dict[str, float]:
        """The last action, within its limits, and rounded where the model's input is Boolean or whole."""
        return self._rounded({name: actuator.command for name, actuator in self._actuators.items()})

    def operating_point(self) -> dict[str, float]:
        """The states, inputs and disturbances at which `linearize` works, with nominal parameters."""
        p = Parameters(self.plant.parameters)
        return self.initial_point() | {name: p[value] for name, value in self.plant.operating_point.items()}

    def initial_point(self) -> dict[str, float]:
        """The states, inputs and disturbances with which an episode begins, with nominal parameters."""
        plant, p = self.plant, Parameters(self.plant.parameters)
        held = {name: SimulatedActuator(name, plant, p).applied for name in plant.inputs}
        held |= {name: value_at(0.0, waveform, p) for name, waveform in plant.disturbances.items()}
        u = np.array(list(held.values()))
        with closing(self._build_model()) as model:
            model.start(self._initial_states(p), u, p)
            states = dict(zip(self.state_names, model.read(0.0, u)[0], strict=True))
        return states | held

    def linearize(self) -> Matrices:
        """The matrices at `sample_time`, without instruments. B and D have a column for each of `input_names`.

        The states are `state_names`, and then earlier values of the inputs in `delay_states`.
        """
        with closing(self._build_model()) as model:  # not the one that may be in an episode
            a, b, c, d = model.linearize(*self._operating_vectors(), Parameters(self.plant.parameters))
        if not all(np.isfinite(matrix).all() for matrix in (a, b, c, d)):
            raise InputError(f"'{self.plant.name}' has no finite derivatives there. Set env.plant.operating_point.")
        return Matrices(a, b[:, : len(self.input_names)], c, d[:, : len(self.input_names)])

    def response_at_operating_point(self) -> tuple[np.ndarray, np.ndarray]:
        """The states one sample after `operating_point`, and the outputs at it: what `linearize` leaves out."""
        x, u = self._operating_vectors()
        with closing(self._build_model()) as model:
            model.start(x.tolist(), u, Parameters(self.plant.parameters))
            outputs = model.read(0.0, u)[1]
            model.advance(0.0, u)
            return np.array(model.read(self.sample_time, u)[0]), np.array(outputs)

    def _operating_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        point = np.array(list(self.operating_point().values()))
        return point[: len(self.state_names)], point[len(self.state_names) :]

    def _set_up(self, p: Parameters, noise: np.random.Generator) -> None:
        plant = self.plant
        self._p, self._steps, self._time = p, 0, 0.0
        self._actuators = {name: SimulatedActuator(name, plant, p) for name in self.input_names}
        self._sensors = {name: SimulatedSensor(name, plant, p, noise) for name in self.output_names}
        self._integrators = {name: Integrator(error, plant, p) for name, error in self._integrals.items()}
        self._disturbances = {name: value_at(0.0, waveform, p) for name, waveform in plant.disturbances.items()}

    def _initial_states(self, p: Parameters) -> list[float | None]:
        values = (self.plant.states.get(name) for name in self.state_names)
        return [None if value is None else p[value] for value in values]

    def _held_inputs(self) -> np.ndarray:
        return np.array([*(actuator.applied for actuator in self._actuators.values()), *self._disturbances.values()])

    def _rounded(self, values: dict[str, float]) -> dict[str, float]:
        """Round those inputs or disturbances that are Boolean or whole in the model."""
        return values | {
            name: rounded(values[name]) for name, rounded in self._model.rounding.items() if name in values
        }

    def _signals_between(self, held: dict[str, float], point: SolverPoint) -> Named:
        """The signals at a point between two samples. Inputs, disturbances and integrals are those in `held`."""
        time, states, outputs = point
        signals = held | dict(zip(self.state_names + self.output_names, states + outputs, strict=True), time=time)
        signals |= {name: value_at(time, waveform, self._p) for name, waveform in self.plant.reference_signals.items()}
        return Named(**signals | tracking_errors(self.plant, signals))

    def _sample(self, u: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        plant, time, p = self.plant, self._time, self._p
        states, outputs = self._model.read(time, u)
        signals = {"time": time, **dict(zip(self.state_names + self.output_names, states + outputs, strict=True))}
        if not abs(sum(states) + sum(outputs)) < 1e18:  # its square must still fit a float32
            raise SimulatorError(self._runaway_message(signals))
        references = {name: value_at(time, waveform, p) for name, waveform in plant.reference_signals.items()}
        self._disturbances = {name: value_at(time, waveform, p) for name, waveform in plant.disturbances.items()}
        measured = {name: sensor.read(signals[name]) for name, sensor in self._sensors.items()} | references
        measured |= tracking_errors(plant, measured)
        integrals = {name: self._integrators[name](measured[error]) for name, error in self._integrals.items()}
        measured |= integrals | {name: actuator.command for name, actuator in self._actuators.items()}
        applied = {name: actuator.applied for name, actuator in self._actuators.items()}
        signals |= references | self._rounded(applied | self._disturbances)
        signals |= tracking_errors(plant, signals) | integrals
        self._signals = signals
        observation = [measured.setdefault(name, signals[name]) for name in self._observed]
        if self._renderer:
            self._renderer.add(signals)
        return np.array(observation, np.float32), {"signals": signals, "measured": measured}

    def _runaway_message(self, signals: dict[str, float]) -> str:
        name = max(signals, key=lambda name: math.inf if math.isnan(signals[name]) else abs(signals[name]))
        stiff = " If it is stiff, set env.plant.solver to lsoda." if self.plant.solver == "rk4" else ""
        return (
            f"The plant's '{name}' is {signals[name]:g} at t = {self._time:g} s. If the plant can run away, end the "
            f"episode before that with env.plant.fail.{stiff}"
        )
