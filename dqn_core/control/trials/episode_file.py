"""The file of a scenario's episodes: a row for each, with what it drew, its result and all its figures."""

from typing import BinaryIO

from dqn_core.control.trials.judging import Judgement
from dqn_core.control.trials.played import PlayedEpisode
from dqn_core.control.trials.signal_files import Origin, distinct
from dqn_core.spec.requirements import Requirement
from dqn_core.text.csv_cells import write_csv_rows


def episodes_name(scenario: int) -> str:
    return f"episodes-{scenario}.csv"


class EpisodeWriter:
    """Writes rows with the `figures` of these names. A figure with a value for each of several steps shows the one
    that its first requirement judged, or else the greatest."""

    def __init__(
        self, file: BinaryIO, figures: list[str], parameters: list[str], requirements: list[Requirement]
    ) -> None:
        self._file, self._parameters, self._is_judged = file, parameters, bool(requirements)
        least = {each.name: not each.is_upper_limit for each in reversed(requirements) if not each.is_on_margins}
        names = dict.fromkeys([*reversed(least), *figures])
        self._picks = {name: min if least.get(name, name.endswith(".settling_min")) else max for name in names}
        results = ("passed", "missed") if requirements else ()
        header = [*Origin._fields, "seed", *results, "terminated", "return", *parameters, *names]
        write_csv_rows(file, [distinct(header)])

    def write(self, origin: Origin, seed: int, episode: PlayedEpisode, judgement: Judgement) -> None:
        figures, measures = episode.figures, episode.measures
        results = (int(judgement.passed), " & ".join(judgement.missed)) if self._is_judged else ()
        drawn = (episode.parameters[name] for name in self._parameters)
        values = (pick(measures[name]) if name in measures else None for name, pick in self._picks.items())
        row = (*origin, seed, *results, figures["terminated"], figures["return_mean"], *drawn, *values)
        write_csv_rows(self._file, [row])
