"""Where each number of an episode lies in the row of floats that is its whole state."""

from enum import IntEnum

import numpy as np

from dqn_core.control.plants.conditioning import conditioning_of, value_names
from dqn_core.control.plants.instruments import Delay
from dqn_core.control.plants.model import PlantModel
from dqn_core.spec.plant import Plant


class Status(IntEnum):
    RUNNING = 0
    FINISHED = 1
    """The episode has lasted the plant's `duration`."""
    FAILED = 2
    BROKEN = 3
    """A step ran away, or could not be solved. The row is otherwise as it was before that step."""


RUNNING, FINISHED, FAILED, BROKEN = map(float, Status)
"""The statuses as a row has them."""

Peaks = dict[str, tuple[float, float]]
"""By signal, the least and the greatest value that it has had between samples."""


class PlantColumns:
    """A plant's row. A slice is a block of numbers, and an integer is one number."""

    def __init__(self, plant: Plant, model: PlantModel, bounds: int) -> None:
        self.width = 0
        self.input_delays = [Delay(each.delay, f"inputs.{name}.delay", plant) for name, each in plant.inputs.items()]
        self.output_delays = [Delay(each.delay, f"outputs.{name}.delay", plant) for name, each in plant.sensors.items()]
        of_model = dict.fromkeys([*model.state_names, *plant.sensors])
        held = [*plant.inputs, *plant.disturbances]
        self.signal_names = ["time", *of_model, *plant.reference_signals, *held, *plant.errors, *plant.integrals]
        self.value_names = value_names(plant)
        conditioning = conditioning_of(plant)

        self.action = self._block(len(plant.inputs))
        self.conditioning = self._block(len(conditioning.start()))
        self.input_lines = [self._block(delay.longest) for delay in self.input_delays]
        self.output_lines = [self._block(delay.longest) for delay in self.output_delays]
        self.u = self._block(len(held))
        """What the model is given over the present sample: the inputs that have arrived, then the disturbances."""
        self.changes = self._block(len(plant.inputs))
        self.values = self._block(len(self.value_names))
        """What a controller measures and works out."""
        self.margins = self._block(bounds)
        """How far inside each bound of `fail.limits` its signal is."""
        self.running_reward = self._block(1).start
        """The last step's reward without that for failing."""
        self.rates = self._block(0 if plant.solver == "rk4" or not plant.ode else model.size)
        self.model = self._block(model.size)
        self.constants = slice(self.width - model.constant_count, self.width)
        self.moving = slice(0, self.constants.start)
        """The numbers that derivatives are taken of, and by."""

        self.parameters = self._block(len(plant.parameters))
        self.noise = self._block(len(plant.sensors))
        """The next sample's draws from the standard normal distribution."""
        self.signals = self._block(len(self.signal_names))
        """The true values at the last sample."""
        self.steps, self.status, self.reward, self.failures = range(self.width, self._block(4).stop)
        self.point, self.substep, self.substeps = range(self.width, self._block(3).stop)
        """The time within a sample that the solver has reached, and how many fixed steps it has taken and takes."""
        self.solver = self._block(4)
        """The adaptive solver's first step, how often it looks for a failure, its tolerance, and the sample time."""
        self.peak_names = [name for name in plant.peak_signals if name in self.signal_names]
        self.least, self.most = self._block(len(self.peak_names)), self._block(len(self.peak_names))
        """The extremes of those signals so far, at the start and between samples."""

        self.time = self.signals.start
        first = self.time + 1 + len(of_model) + len(plant.reference_signals) + len(plant.inputs)
        self.disturbances = slice(first, first + len(plant.disturbances))
        self.measured = slice(self.values.start, self.values.start + len(plant.measured))
        self.observation = self.values.start + np.array(conditioning.observed)
        self.commands = slice(*(self.conditioning.start + end for end in conditioning.commands.indices(self.width)[:2]))
        """The last action, within its limits."""

    def peaks(self, row: np.ndarray) -> Peaks:
        return dict(zip(self.peak_names, zip(row[self.least], row[self.most], strict=True), strict=True))

    def _block(self, size: int) -> slice:
        self.width += size
        return slice(self.width - size, self.width)
