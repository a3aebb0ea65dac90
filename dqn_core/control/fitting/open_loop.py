"""A plant's bare dynamics, driven by given inputs: without instruments, references, reward or failure."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from dqn_core.control.plants.batch import PlantBatch, model_builder
from dqn_core.control.plants.columns import Status
from dqn_core.control.plants.episodes import Episodes
from dqn_core.control.plants.linear import LinearModel, LinearSystem
from dqn_core.control.plants.parameters import Parameters
from dqn_core.errors import InputError
from dqn_core.spec.plant import Actuator, Plant, Reward, Sensor
from dqn_core.spec.plant_values import ParameterName

_TOLERANCE = 1e-8  # of a solver, whose error must be far below the differences that give the slopes


class SteppedLoop:
    """Plays an ODE or an FMU. `ranges` are those of the inputs and disturbances, and `states` get given starts."""

    def __init__(self, plant: Plant, ranges: Mapping[str, tuple[float, float]], states: Sequence[str]) -> None:
        starts = {name: ParameterName(f"{name} at the start") for name in (*ranges, *states)}
        self._starts, self._stated, p = list(map(str, starts.values())), plant.states, Parameters(plant.parameters)
        usual = {str(start): p.get(plant.states.get(name), 0.0) for name, start in starts.items()}
        bare: dict[str, object] = {
            "parameters": plant.parameters | usual,
            "states": plant.states | {name: starts[name] for name in states},
            "inputs": {name: Actuator(min=low, max=high, initial=starts[name]) for name, (low, high) in ranges.items()},
            "outputs": dict.fromkeys(plant.outputs, Sensor()),
            "reward": Reward(weights={"time": 0}),
            "tolerance": plant.tolerance if plant.fmu else min(plant.tolerance or 1, _TOLERANCE),
            "observe": None,
        }
        bare |= {key: {} for key in ("reference_signals", "disturbances", "errors")}
        self._batch = PlantBatch(plant.model_copy(update=bare).with_loops(()))
        self._outputs = [self._batch.signal_names.index(name) for name in plant.sensors]

    def close(self) -> None:
        self._batch.close()

    def usual_states(self, p: Parameters, before: np.ndarray) -> dict[str, float]:
        """The states with which the spec begins an episode."""
        return {name: float(p.get(value, 0.0)) for name, value in self._stated.items()}

    def play(self, parameters: list[Parameters], before: np.ndarray, states: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The outputs by time, episode and output, for `u` by time and episode. An episode that breaks has NaN."""
        batch, outputs = self._batch, np.full((len(u) + 1, len(parameters), len(self._outputs)), np.nan)
        columns = {name: np.array([p[name] for p in parameters]) for name in parameters[0].values}
        columns |= zip(self._starts, np.hstack([before, states]).T, strict=True)
        for first in range(0, len(parameters), batch.capacity):
            part = slice(first, first + batch.capacity)
            given = {name: column[part] for name, column in columns.items()}
            try:
                episodes = Episodes(batch, count=len(before[part]), parameters=given, noise=False)
                signals = episodes.play(u[:, part])[..., self._outputs]
                outputs[:, part] = np.where(episodes.status[:, None] == Status.BROKEN, np.nan, signals)
            except InputError:
                raise
            except Exception as error:
                if not batch.plant.fmu:  # FMPy raises plain Exceptions for values that an FMU rejects
                    raise InputError(f"'{batch.plant.name}' fails with {type(error).__name__}: {error}") from error
        return outputs


class LinearLoop:
    """Plays a linear plant like `SteppedLoop`, but all steps at once, so that a dead time may have any length."""

    def __init__(self, plant: Plant, states: Sequence[str]) -> None:
        model = model_builder(plant)()
        assert isinstance(model, LinearModel)
        self._plant, self._model, self._states = plant, model, states
        self._sampled_with = functools.lru_cache(256)(model.sampled_with)  # every stretch of a log asks again

    def close(self) -> None:
        self._model.close()

    def usual_states(self, p: Parameters, before: np.ndarray) -> dict[str, float]:
        """The states with which the spec begins an episode, after the inputs `before`."""
        return self._usual_states(self._sampled_with(p).system, p, before)

    def play(self, parameters: list[Parameters], before: np.ndarray, states: np.ndarray, u: np.ndarray) -> np.ndarray:
        outputs = np.full((len(u) + 1, len(parameters), len(self._plant.sensors)), np.nan)
        for number, p in enumerate(parameters):
            with suppress(InputError, ValueError):  # some of the values that are tried give no system
                outputs[:, number] = self._response(p, states[number], np.vstack([before[number], u[:, number]]))
        return outputs

    def _usual_states(self, system: LinearSystem, p: Parameters, before: np.ndarray) -> dict[str, float]:
        at_rest = zip(self._model.state_names, (system.rest @ before[system.sources]).tolist(), strict=True)
        return {name: p.get(self._plant.states.get(name), value) for name, value in at_rest}

    def _response(self, p: Parameters, states: np.ndarray, u: np.ndarray) -> np.ndarray:
        """The outputs at each sample. `u[k]` is held up to sample k, so its first row is from before the start."""
        system, lags, sample, *_ = self._sampled_with(p)
        ages = np.arange(len(u))[:, None] - lags
        v, older = (u[np.maximum(ages - extra, 0), system.sources] for extra in (0, 1))
        x, power = v @ sample.B.T + (older - v) @ sample.B_older.T, sample.A
        x[0] = list((self._usual_states(system, p, u[0]) | dict(zip(self._states, states, strict=True))).values())
        for span in 2 ** np.arange((len(u) - 1).bit_length()):  # each pass doubles the earlier steps that x sums
            x[span:] += x[:-span] @ power.T
            power = power @ power
        return np.asarray(x @ system.C.T + v @ system.D.T + system.offset)
