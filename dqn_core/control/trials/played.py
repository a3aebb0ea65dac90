"""An episode that has been played, with all that is measured of it."""

from typing import NamedTuple

from dqn_core.control.plants.columns import Peaks
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.trials.figures import SUMMARY_FIGURES, step_figures
from dqn_core.control.trials.measures import (
    Measures,
    Response,
    input_changes,
    measure,
    measure_response,
    response_figures,
    responses_of,
    unit_of,
)
from dqn_core.control.trials.signals import Signals
from dqn_core.control.trials.step_response import StepInfo
from dqn_core.runs.documents import Json
from dqn_core.spec.plant import Plant
from dqn_core.spec.task_arguments import STEP_FIGURES, Simulate


class PlayedEpisode(NamedTuple):
    signals: Signals
    changes: Signals
    """Each input's change from one sample to the next."""
    figures: Json
    """The outputs of a trial that had only this episode."""
    measures: Measures
    steps: list[StepInfo]
    """The steps of the signal that `step_response` names."""
    responses: dict[str, Response]
    parameters: dict[str, float]
    has_failed: bool
    """Whether a plant has failed. Another simulator may well end an episode that succeeds."""
    breakdown: str | None = None
    """Why the plant could not be stepped any further."""


def measure_episode(
    signals: Signals, figures: Json, parameters: dict[str, float], peaks: Peaks, options: Simulate, plant: Plant | None
) -> PlayedEpisode:
    """Add the figures of the signals and the responses to those of the return. A plant that failed has none."""
    p, has_failed = Parameters({}, given=parameters), bool(plant and figures["terminated"])
    responses = {
        name: measure_response(signals, how, plant, p, is_stated=how is options.step_response)
        for name, how in responses_of(options, plant).items()
    }
    changes, steps = input_changes(signals, plant, p), list[StepInfo]()
    measures = {} if has_failed else measure(signals, changes, peaks, responses)
    if responses:
        summaries = {name: _summary(name, len(each.steps), measures, plant) for name, each in responses.items()}
        figures = figures | {"responses": summaries}
    if options.step_response:
        steps, error, _ = responses[options.step_response.signal]
        figures = figures | step_figures(steps) | {"steady_state_error_max": error}
        figures |= dict.fromkeys(STEP_FIGURES if has_failed else ())
    return PlayedEpisode(signals, changes, figures, measures, steps, responses, parameters, has_failed)


def _summary(signal: str, steps: int, measures: Measures, plant: Plant | None) -> Json:
    found: Json = {"steps": steps}
    for figure in filter(response_figures(plant).__contains__, SUMMARY_FIGURES):
        worst = max(measures.get(f"{signal}.{figure}", ()), default=None)
        found[figure] = {"worst": worst, "episodes": int(worst is not None), "unit": unit_of(signal, figure, plant)}
    return found
