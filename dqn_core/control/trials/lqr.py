"""A discrete LQR that follows references, with a Kalman filter for the states.

It steers towards the cheapest steady state in which the outputs equal their references. For integral action, the
filter's prediction errors are averaged and taken for a constant disturbance, which shifts that steady state
(offset-free control). The nominal response then stays the optimal one, and saturation winds nothing up, since the
filter is given the action that was really taken.
"""

import math
from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import Box

from dqn_core.control.plants.conditioning import conditioning_of, value_names
from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials.augmented_model import AugmentedModel
from dqn_core.control.trials.signals import look_up, sample_time
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Env
from dqn_core.errors import InputError, suggest
from dqn_core.policy.controller import Controller, Law
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import Lqr

_SENSOR_NOISE = 0.01  # as a part of how far the actuators move an output
_STATE_NOISE = 0.1  # likewise, for disturbances that do not act where the inputs do
_FASTEST_AVERAGE = 0.2  # of the prediction errors, per sample


def lqr_gain(a: np.ndarray, b: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The K of `u = -K x`, as from MATLAB's `dlqr`. `cost` is `[[Q, N], [N', R]]`."""
    from scipy.linalg import solve_discrete_are

    size = len(a)
    q, n, r = cost[:size, :size], cost[:size, size:], cost[size:, size:]
    p = solve_discrete_are(a, b, q, r, s=n)
    return np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a + n.T)


class LqrDesign:
    """The regulator and the filter for a plant. One that cannot be stabilised or observed raises `LinAlgError`."""

    def __init__(self, options: Lqr, env: PlantEnv, key: str) -> None:
        self.model = model = AugmentedModel(env)
        self.plant = plant = env.plant
        self.outputs = env.output_names
        self.errors = _errors_to_track(options, plant, key)
        weights = _weights(options, plant, [*model.signals, *self.errors, *plant.integrals], key)
        self.integrals = [name for name in plant.integrals if weights.get(name)]
        self._a, self._b = model.transition[:, : model.size], model.transition[:, model.size : -1]
        self._tracked = [self.outputs.index(output) for _, output in self.errors.values()]
        self.gain, closed_loop = self._gain(weights, plant)
        if (slowest := float(np.abs(np.linalg.eigvals(closed_loop)).max())) >= 1 - 1e-12:
            raise np.linalg.LinAlgError
        self.filter_gain = self._kalman_gain(options, env, closed_loop, key)
        integral_time = options.integral_time
        pole = np.exp(-plant.sample_time / integral_time) if integral_time else max(slowest, 1 - _FASTEST_AVERAGE)
        self.averaging = float(1 - pole) if options.tracking == "integral" else 0.0
        self._steady, self._steady_offset = self._steady_states(weights, key)

    def _gain(self, weights: Mapping[str, float], plant: Plant) -> tuple[np.ndarray, np.ndarray]:
        """The gain for the state and then for the weighted integrals of errors, and the closed loop's matrix."""
        model, count = self.model, len(self.integrals)
        size, errors = model.size, list(self.errors)
        rows = model.signals | {name: model.signals[output] for name, (_, output) in self.errors.items()}
        costs = [np.sqrt(weights.get(name, 0)) * np.insert(row[:-1], size, [0] * count) for name, row in rows.items()]
        costs += [np.sqrt(weights[name]) * np.eye(len(costs[0]))[size + n] for n, name in enumerate(self.integrals)]
        summed = model.measurement[[self._tracked[errors.index(plant.integrals[name])] for name in self.integrals]]
        a = np.block([[self._a, np.zeros((size, count))], [-plant.sample_time * summed[:, :size], np.eye(count)]])
        b = np.vstack([self._b, np.zeros((count, self._b.shape[1]))])
        gain = lqr_gain(a, b, np.transpose(costs) @ costs)
        return gain, a - b @ gain

    def _kalman_gain(self, options: Lqr, env: PlantEnv, closed_loop: np.ndarray, key: str) -> np.ndarray:
        from scipy.linalg import solve_discrete_are, solve_discrete_lyapunov

        model, size = self.model, self.model.size
        assert isinstance(env.action_space, Box)
        disturbance = model.input_effect * (env.action_space.high - env.action_space.low)
        noise, c = disturbance @ disturbance.T, model.measurement[:, :size]
        reach = solve_discrete_lyapunov(closed_loop, np.pad(noise, (0, len(self.integrals))))[:size, :size]
        reach = reach + 1e-12 * np.trace(reach) * np.eye(size)  # some states no input moves
        noise += np.diag(_STATE_NOISE**2 * np.diag(reach) * (np.arange(size) < len(env.state_names)))
        deviations = dict(zip(self.outputs, _SENSOR_NOISE * np.sqrt(np.diag(c @ reach @ c.T)), strict=True))
        for name, deviation in options.sensor_noise.items():
            look_up(deviations, name, f"{key}.sensor_noise")
            deviations[name] = deviation
        sensors = np.diag(np.square(list(deviations.values())))
        p = solve_discrete_are(self._a.T, c.T, noise, sensors)
        return np.linalg.solve(c @ p @ c.T + sensors, c @ p).T

    def _steady_states(self, weights: Mapping[str, float], key: str) -> tuple[np.ndarray, np.ndarray]:
        """The cheapest `[state, action]` that meets the conditions of `target`, as a matrix and a constant."""
        from scipy.linalg import null_space

        model = self.model
        conditions = np.vstack([np.eye(*model.transition.shape) - model.transition, model.measurement[self._tracked]])
        left = conditions[:, :-1]
        free = null_space(left)
        if left.shape[1] - free.shape[1] < len(left):
            raise InputError(f"{key}: no steady inputs hold {' and '.join(self.errors)} at zero in the linear model.")
        costs = np.array([np.sqrt(weights.get(name, 0)) * row for name, row in model.signals.items()])
        cheapen = free @ np.linalg.pinv(costs[:, :-1] @ free)
        solve = (np.eye(len(free)) - cheapen @ costs[:, :-1]) @ np.linalg.pinv(left)
        return solve, -solve @ conditions[:, -1] - cheapen @ costs[:, -1]

    def target(self, references: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """The steady `[state, action]` if the filter's prediction errors stay at `bias`. Each episode is a row."""
        drift = bias @ self.filter_gain.T
        unexplained = bias - drift @ self.model.measurement[:, : self.model.size].T
        wanted = np.hstack([drift, references - unexplained[:, self._tracked]])
        return np.asarray(wanted @ self._steady.T + self._steady_offset)


def _errors_to_track(options: Lqr, plant: Plant, key: str) -> dict[str, tuple[str | float, str]]:
    """Each error's reference and output: the plant's own, or else those of the baseline."""
    if plant.errors or options.signal is None or options.reference is None:
        return {name: (error.reference, error.output) for name, error in plant.errors.items()}
    if options.signal not in plant.sensors:
        raise InputError(f"{key}: '{options.signal}' is not measured.{suggest(options.signal, plant.sensors)}")
    return {"error": (options.reference, options.signal)}


def _weights(options: Lqr, plant: Plant, known: list[str], key: str) -> dict[str, float]:
    for name in options.weights or ():
        look_up(dict.fromkeys(known), name, f"{key}.weights")
    weights = options.weights or plant.reward.weights
    for name in plant.inputs:
        if not (weights.get(name) or weights.get(f"{name}_change")):
            raise InputError(
                f"{key} needs a weight on each input, but has none on '{name}'. Give it `weights`, such as "
                f"{{{known[0]}: 1, {name}: 0.01}}."
            )
    return weights


def _design(options: Lqr, nominal: EnvSpec, env: Env, key: str) -> LqrDesign:
    """Design for the run's own plant, since the other controllers are not told what a scenario changes either."""
    if not nominal.plant:
        raise InputError(f"{key}: LQR needs the model of an env.plant.")
    with EnvFactory(nominal).opened() as designed_for:
        plant = designed_for.unwrapped
        assert isinstance(plant, PlantEnv)
        if (plant.action_space, sample_time(plant)) != (designed_for.action_space, sample_time(env)):
            raise InputError(f"{key}: LQR needs the sample time of env.plant, and actions that no wrapper changes.")
        try:
            return LqrDesign(options, plant, key)
        except InputError:
            raise
        except ValueError:  # which a LinAlgError is
            raise InputError(
                f"{key}: LQR finds no stable loop. Each unstable mode of the linearised plant must be moved by an "
                "input, show in an output, and have a weight."
            ) from None


class LqrLaw(Law):
    """Acts on the outputs, the last inputs, the weighted integrals, and then the references that are signals."""

    def __init__(self, design: LqrDesign, space: Box) -> None:
        self._design, self._limits = design, (space.low, space.high)
        references = [reference for reference, _ in design.errors.values()]
        self._is_signal = np.array([isinstance(reference, str) for reference in references], bool)
        self._constants = np.array([0.0 if isinstance(reference, str) else reference for reference in references])
        self._ends = np.cumsum([len(design.outputs), len(space.low), len(design.integrals)])

    def reset(self, inputs: np.ndarray) -> None:
        self._predicted = np.zeros((len(inputs), self._design.model.size))
        self._bias = np.zeros((len(inputs), len(self._design.outputs)))

    def act(self, observations: np.ndarray, first: bool) -> np.ndarray:
        design, model = self._design, self._design.model
        outputs, inputs, integrals, signals = np.split(observations, self._ends, axis=1)
        references = np.tile(self._constants, (len(outputs), 1))
        references[:, self._is_signal] = signals
        predicted = model.state_at_rest(inputs, outputs) if first else self._predicted
        innovation = outputs - predicted @ model.measurement[:, : model.size].T - model.measurement[:, -1]
        state = predicted + innovation @ design.filter_gain.T
        self._bias = self._bias + design.averaging * (innovation - self._bias)
        steady_state, steady_action = np.split(design.target(references, self._bias), [model.size], axis=1)
        action = np.clip(steady_action - np.hstack([state - steady_state, integrals]) @ design.gain.T, *self._limits)
        self._predicted = np.hstack([state, action, np.ones((len(state), 1))]) @ model.transition.T
        return np.asarray(action)

    def memory(self) -> list[np.ndarray]:
        return [self._predicted, self._bias]


def lqr_controller(options: Lqr, nominal: EnvSpec, env: Env, key: str) -> Controller:
    design, space = _design(options, nominal, env, key), env.action_space
    assert isinstance(space, Box)
    plant = design.plant
    references = [name for name, _ in design.errors.values() if isinstance(name, str)]
    places = {name: place for place, name in enumerate(value_names(plant))}
    names = (*design.outputs, *plant.inputs, *design.integrals, *references)
    observed = tuple(int(look_up(places, name, f"{key}.reference")) for name in names)
    known = conditioning_of(plant)
    inputs = tuple(limits._replace(largest_change=math.inf) for limits in known.inputs)  # its model has no rates
    conditioning = known._replace(inputs=inputs, loops=(), observed=observed)
    return Controller(LqrLaw(design, space), conditioning, plant.measured, list(plant.inputs))
