"""What short trials of a plant show before training: the size of a useful input, and whether a gradient reaches it."""

import numpy as np

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.tape import Tape
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.plant import Plant

_TOLERANCE = 1e-4  # of the adaptive solver, unless the spec states one
_EPISODES = 32
_SHARES = 4.0 ** np.arange(-16, 0)  # of an input's range


def plant_of(env: EnvSpec) -> Plant:
    """The plant with `env.kwargs` applied, and with episodes that end at `env.max_episode_steps`."""
    assert env.plant
    plant = env.plant.with_parameters(env.kwargs)
    return plant.model_copy(update={"duration": env.episode_steps * plant.sample_time})


def tape_of(env: EnvSpec, count: int, length: int) -> Tape:
    plant = plant_of(env)
    return Tape(PlantBatch(plant, plant.tolerance or _TOLERANCE), count, length)


def dead_time(plant: Plant) -> int:
    """The nominal delay in samples, from the slowest input to the slowest reading."""
    p, parts = Parameters(plant.parameters), (plant.inputs.values(), plant.transfer_functions, plant.sensors.values())
    return round(sum(max((p[each.delay] for each in part), default=0) for part in parts) / plant.sample_time)


def _limits(plant: Plant) -> np.ndarray:
    """The lowest, highest and initial values, shaped (3, inputs)."""
    return np.array([limits[:3] for limits in conditioning_of(plant).inputs], float).T


def useful_sizes(tape: Tape, plant: Plant, shortest: int, longest: int) -> np.ndarray:
    """For each input, the size of the best constant departure from its initial value, or 0 if none helps.

    It is the root mean square over episodes, at the length between `shortest` and `longest` steps where it is largest.
    The limits tell little of it, since a user who has none writes huge ones.
    """
    low, high, initial = _limits(plant)

    def returns_so_far(action: np.ndarray) -> np.ndarray:
        actions = np.tile(action, (len(tape.reset(0)), 1))
        rewards = [np.where(failed, -np.inf, reward) for _, reward, failed, _ in map(tape.step, [actions] * longest)]
        return np.cumsum(rewards, 0)[shortest - 1 :]

    at_rest, sizes = returns_so_far(initial), []
    for direction in np.diag(high - low):
        best, best_sizes = at_rest, np.zeros_like(at_rest)
        for action in np.clip(initial + np.outer(np.outer(_SHARES, (-1, 1)), direction), low, high):
            returns = returns_so_far(action)
            best_sizes[returns > best] = np.abs(action - initial).max()
            best = np.maximum(best, returns)
        sizes.append(np.sqrt(np.square(best_sizes).mean(1)).max())
    return np.array(sizes)


def why_no_gradient(env: EnvSpec) -> str | None:
    """Why a plant's episodes give no gradient that is worth following, or None if they do."""
    plant, rng = plant_of(env), np.random.default_rng(0)
    if plant.fmu:
        return "an FMU gives no derivatives"
    if obstacle := (batch := PlantBatch(plant)).obstacle:
        return f"the plant cannot be compiled ({obstacle})"
    tape, (low, high, initial) = Tape(batch, _EPISODES, env.horizon), _limits(plant)
    # Half of the episodes take any input, and the others ever smaller ones, with which an unstable plant lasts.
    shares = rng.uniform(-1, 1, (_EPISODES, len(low))) * np.geomspace(1e4, 1e-4, _EPISODES).clip(max=1)[:, None]
    actions = np.clip(initial + shares * (high - low), low, high)
    tape.reset(0)
    for _ in range(env.horizon):
        observations, _, _, margins = tape.step(actions)
    if reaches_later_rewards(tape, env.horizon, observations.shape, margins.shape):
        return None
    return f"{no_effect(plant)}, as when the reward only counts or the plant only switches"


def reaches_later_rewards(tape: Tape, steps: int, observations: tuple[int, ...], margins: tuple[int, ...]) -> bool:
    """Whether any action of the tape's `steps` has a gradient through the plant's state. The others are shapes.

    A cost of the inputs alone would teach a controller to rest. A reward holds its own step's action and the one
    before, so only each fourth reward is counted, for the two actions before those.
    """
    for step in reversed(range(steps)):
        by_rewards = np.full(observations[0], step % 4 == 3 or steps < 4)
        if tape.back(np.zeros(observations), by_rewards, np.zeros(margins)).any() and step % 4 < 2:
            return True
    return False


def no_effect(plant: Plant) -> str:
    return f"a small change of {' or '.join(map(repr, plant.inputs))} changes no later reward"
