"""A plant's model with its actuators, sensors, references and reward, as a Gymnasium environment."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from dqn_core.control.plants.batch import PlantBatch, model_builder
from dqn_core.control.plants.columns import RUNNING, Peaks
from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.control.plants.episodes import noise_seed
from dqn_core.control.plants.model import Matrices, PlantModel
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.rendering import EpisodeRenderer
from dqn_core.control.plants.scorer import Scorer
from dqn_core.control.plants.unused import refuse_unused_parameters
from dqn_core.control.plants.waveforms import value_at
from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant


class PlantBuilder:
    """Finds a plant's functions and checks its files, once. Called with whether to render, it builds a simulator."""

    def __init__(self, plant: Plant, kwargs: Mapping[str, Any]) -> None:
        declared, plant = plant, plant.with_parameters(kwargs)
        self._plant, self._build_model, self._scorer = plant, model_builder(plant), Scorer(plant)
        self._shared: PlantBatch | None = None
        if not plant.references:  # with functions, only `check_new_plant` asks this, so that stored runs still open
            refuse_unused_parameters(plant, plant.parameters.keys() - declared.named_parameters)

    def __call__(self, render: bool) -> "PlantEnv":
        return PlantEnv(self.batch(), self._build_model, render)

    def batch(self) -> PlantBatch:
        """The plant for many episodes at once. Only an FMU has a state of its own, so any other is compiled once."""
        batch = self._shared or PlantBatch(self._plant, model=self._build_model(), scorer=self._scorer)
        self._shared = None if self._plant.fmu else batch
        return batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shared": None}  # machine code stays in its process


class PlantEnv(gym.Env[np.ndarray, np.ndarray]):
    """A plant as a simulator, whose action is the inputs in their own units.

    `info["signals"]` has every signal's true value, and `info["measured"]` what a controller may read.
    """

    _rows: np.ndarray
    _noise: np.random.Generator | None
    _drawn_noise: np.ndarray
    """The noise of the next steps, as far as `lend` has drawn it."""

    def __init__(self, batch: PlantBatch, build_model: Callable[[], PlantModel], render: bool) -> None:
        self.batch, self._build_model = batch, build_model
        self.plant = plant = batch.plant
        self.sample_time = plant.sample_time
        self.input_names, self.output_names = list(plant.inputs), list(plant.sensors)
        low, high = np.array([(actuator.min, actuator.max) for actuator in plant.inputs.values()], np.float32).T
        self.action_space = Box(low, high)
        self.observation_space = Box(-np.inf, np.inf, (len(plant.observed),))
        self.metadata = {"render_modes": ["rgb_array"]}
        self.render_mode = "rgb_array" if render else None
        self._renderer = EpisodeRenderer(plant) if render else None
        self._last_step, self._has_noise = plant.steps, any(sensor.noise for sensor in plant.sensors.values())
        self._columns, model = self.batch.columns, self.batch.model
        self.input_delays = [delay.nominal for delay in self._columns.input_delays]
        self.output_delays = [delay.nominal for delay in self._columns.output_delays]
        self.state_names, self.delay_states = model.state_names, list(model.delay_states)
        self._commands = self._initial_commands()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        seed = noise_seed(self.np_random)
        self._noise = np.random.default_rng(seed) if self._has_noise else None  # it takes a third of a reset
        self._drawn_noise = np.zeros((0, len(self.output_names)))
        self._rows = self.batch.start(self.batch.draw(self.np_random), self._next_noise(), strict=True)
        if self._renderer:
            self._renderer.clear()
        row = self._rows[0].tolist()
        parameters = dict(zip(self.plant.parameters, row[self._columns.parameters], strict=True))
        return self._observation(), self._info(row) | {"parameters": parameters}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        c, rows = self._columns, self._rows
        rows[0, c.status] = RUNNING  # a caller may go on past an episode's end
        self.batch.step(rows, np.asarray(action).reshape(1, -1), self._next_noise(), strict=True)
        row = rows[0].tolist()
        return self._observation(), row[c.reward], row[c.failures] > 0, row[c.steps] >= self._last_step, self._info(row)

    def lend(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The episode's row and the noise of its next `steps`, for a caller that steps it until `take_back`."""
        if (missing := steps - len(self._drawn_noise)) > 0:
            self._drawn_noise = np.concatenate([self._drawn_noise, self._draw_noise(missing)])
        return self._rows[0], self._drawn_noise[:steps]

    def take_back(self, row: np.ndarray, steps: int) -> None:
        """Go on from `row`, to which that many steps have led since `lend`."""
        self._rows[0], self._drawn_noise = row, self._drawn_noise[steps:]

    def render(self) -> Any:
        return self._renderer.draw() if self._renderer else None

    def close(self) -> None:
        self.batch.close()

    def asked_inputs(self) -> dict[str, float]:
        """The last action, within its limits, and rounded where the model's input is Boolean or whole."""
        rounding = self.batch.model.rounding
        return {
            name: rounding.get(name, float)(value) for name, value in zip(self.input_names, self._commands, strict=True)
        }

    def peaks(self) -> Peaks:
        """The extremes of the plant's `peak_signals` in this episode so far."""
        return self._columns.peaks(self._rows[0])

    def operating_point(self) -> dict[str, float]:
        """The states, inputs and disturbances at which `linearize` works, with nominal parameters."""
        p = Parameters(self.plant.parameters)
        return self.initial_point() | {name: p[value] for name, value in self.plant.operating_point.items()}

    def initial_point(self) -> dict[str, float]:
        """The states, inputs and disturbances with which an episode begins, with nominal parameters."""
        plant, p = self.plant, Parameters(self.plant.parameters)
        held = dict(zip(plant.inputs, self._initial_commands(), strict=True))
        held |= {name: value_at(0.0, waveform, p) for name, waveform in plant.disturbances.items()}
        u, starts = list(held.values()), map(plant.states.get, self.state_names)
        with closing(self._build_model()) as model:
            state = model.start(model.constants(p), [None if each is None else p[each] for each in starts], u, p)
            return dict(zip(self.state_names, model.read(0.0, state, u, p)[0], strict=True)) | held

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
        (x, u), p = (each.tolist() for each in self._operating_vectors()), Parameters(self.plant.parameters)
        with closing(self._build_model()) as model:
            state = model.start(model.constants(p), x, u, p)
            outputs = model.read(0.0, state, u, p)[1]
            *_, end = model.advance(0.0, model.hold(state, u), u, p)
            return np.array(model.read(self.sample_time, end.state, u, p)[0]), np.array(outputs)

    def _operating_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        point = np.array(list(self.operating_point().values()))
        return point[: len(self.state_names)], point[len(self.state_names) :]

    def _initial_commands(self) -> list[float]:
        return [limits.initial for limits in conditioning_of(self.plant).inputs]

    def _next_noise(self) -> np.ndarray:
        noise, self._drawn_noise = self._drawn_noise[:1], self._drawn_noise[1:]
        return noise if len(noise) else self._draw_noise(1)

    def _draw_noise(self, steps: int) -> np.ndarray:
        shape = steps, len(self.output_names)
        return self._noise.standard_normal(shape) if self._noise else np.zeros(shape)

    def _observation(self) -> np.ndarray:
        return np.array(self._rows.take(self._columns.observation), np.float32)

    def _info(self, row: list[float]) -> dict[str, Any]:
        c = self._columns
        signals, self._commands = dict(zip(c.signal_names, row[c.signals], strict=False)), row[c.commands]
        if self._renderer:
            self._renderer.add(signals)
        return {"signals": signals, "measured": dict(zip(c.value_names, row[c.values], strict=False))}
