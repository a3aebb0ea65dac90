"""Playing a `Controller` on many episodes of a compiled plant at once, and recording their signals."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import Peaks, Status
from dqn_core.control.plants.episodes import Episodes
from dqn_core.control.trials.signals import Signals
from dqn_core.policy.controller import Controller

_MAX_BYTES = 16 << 20  # of the signals of the episodes that are played together


class Recorded(NamedTuple):
    signals: Signals
    """The columns that `SignalRecorder` would give."""
    total_reward: float
    status: Status
    parameters: dict[str, float]
    peaks: Peaks


def play_side_by_side(
    batch: PlantBatch, controller: Controller, seeds: list[int], max_steps: int, on_progress: Callable[[], None]
) -> Iterator[Recorded]:
    """Yield the episode of each seed in turn. They are played in groups, so memory does not grow with their number."""
    steps = min(max_steps, batch.plant.steps)
    episode_bytes = 8 * (steps + 1) * (len(batch.signal_names) + len(batch.plant.inputs) + 1)
    size = max(1, min(batch.capacity, _MAX_BYTES // episode_bytes))
    for first in range(0, len(seeds), size):
        yield from _play_group(batch, controller, Episodes(batch, seeds[first : first + size]), steps, on_progress)


def _play_group(
    batch: PlantBatch, controller: Controller, episodes: Episodes, steps: int, on_progress: Callable[[], None]
) -> Iterator[Recorded]:
    plant, count = batch.plant, len(episodes.returns)
    places = [plant.measured.index(name) for name in controller.measured_names]
    true, asked = (np.empty((steps + 1, *each.shape)) for each in (episodes.signals, episodes.commands))
    rewards = np.empty((steps + 1, count))
    controller.reset(inputs=episodes.commands, episodes=count)
    for step in range(steps + 1):
        if step:
            episodes.step(controller.step(episodes.measured[:, places]))
            on_progress()
        true[step], asked[step], rewards[step] = episodes.signals, episodes.commands, episodes.rewards
        if not episodes.running.any():
            break
    for number, (length, status) in enumerate(zip(episodes.lengths, episodes.status, strict=True)):
        signals = dict(zip(batch.signal_names, true[: length + 1, number].T.copy(), strict=True))
        following = np.minimum(np.arange(1, length + 2), length)  # a row has the inputs that were chosen in it
        for place, (name, actuator) in enumerate(plant.inputs.items()):
            if actuator.delay or actuator.rate:
                signals[f"{name}_applied"] = signals[name][following]
            signals[name] = asked[following, number, place]
        signals["reward"] = np.append(rewards[1 : length + 1, number], np.nan)
        parameters = dict(zip(plant.parameters, episodes.parameters[number].tolist(), strict=True))
        peaks = batch.columns.peaks(episodes.rows[number])
        yield Recorded(signals, float(episodes.returns[number]), Status(status), parameters, peaks)
