"""Where each episode of a scenario goes once it is played: to its judge, to the files and to the plot."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.trials.episode_file import EpisodeWriter, episodes_name
from dqn_core.control.trials.judging import Tally
from dqn_core.control.trials.measures import check_requirements, figure_names
from dqn_core.control.trials.played import PlayedEpisode
from dqn_core.control.trials.plot import SignalPlot
from dqn_core.control.trials.signal_files import Origin, WriteSignals
from dqn_core.control.trials.step_response import StepInfo
from dqn_core.runs.files import atomic_file
from dqn_core.spec.plant import Distribution, Plant
from dqn_core.spec.task_arguments import Simulate
from dqn_core.text.csv_cells import write_csv_rows

logger = logging.getLogger(__name__)


class ScenarioLog:
    def __init__(
        self, options: Simulate, plant: Plant | None, write: WriteSignals, episodes: BinaryIO, steps: BinaryIO | None
    ) -> None:
        self._options, self._plant, self._write = options, plant, write
        self._episodes, self._steps = episodes, steps
        self._writer: EpisodeWriter | None = None
        self._drawn = _drawn_parameters(plant) if plant else []
        self._broken: set[str] = set()
        self.plot = SignalPlot(options, plant)
        if steps:
            write_csv_rows(steps, [(*Origin._fields, *StepInfo._fields)])

    def add(self, origin: Origin, seed: int, episode: PlayedEpisode, tally: Tally) -> None:
        self._writer = self._writer or self._begin(episode)
        if episode.breakdown and origin.controller not in self._broken:
            self._broken.add(origin.controller)
            where = f"Scenario {origin.scenario}, {origin.controller}, episode {origin.episode}"
            logger.warning("%s: %s Every such episode fails the requirements.", where, episode.breakdown)
        drawn = {name: episode.parameters[name] for name in self._drawn}
        judgement = tally.add(episode.measures, drawn, episode.has_failed)
        self._writer.write(origin, seed, episode, judgement)
        self._write(origin, episode.signals)
        if self._steps:
            write_csv_rows(self._steps, ((*origin, *step) for step in episode.steps))
        self.plot.offer(origin, episode, judgement.excess)

    def _begin(self, first: PlayedEpisode) -> EpisodeWriter:
        """Only an episode tells which signals a simulator has."""
        if first.breakdown is None:
            check_requirements(self._options, self._plant, first.signals)
        names = figure_names(first.signals, first.responses, self._plant)
        return EpisodeWriter(self._episodes, names, list(first.parameters), self._options.requirements)


@contextmanager
def scenario_log(
    folder: Path, number: int, options: Simulate, plant: Plant | None, write: WriteSignals
) -> Iterator[ScenarioLog]:
    """Open the files of the scenario's episodes and, with `step_response`, of its steps."""
    with (
        atomic_file(folder / episodes_name(number)) as episodes,
        atomic_file(folder / f"stepinfo-{number}.csv") if options.step_response else nullcontext() as steps,
    ):
        yield ScenarioLog(options, plant, write, episodes, steps)


def _drawn_parameters(plant: Plant) -> list[str]:
    nominal = Parameters(plant.parameters)
    distributions = (name for name, declared in plant.parameters.items() if isinstance(declared, Distribution))
    return [name for name in distributions if len(set(nominal.extent(name))) > 1]
