"""One scenario: the policy and each baseline play the same episodes of one simulator."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials import figures
from dqn_core.control.trials.baselines import built_in_controller
from dqn_core.control.trials.controllers import (
    ControllerError,
    Reading,
    StartController,
    own_controller,
    policy_controller,
    stepping,
)
from dqn_core.control.trials.plot import SignalPlot, plot_name, scenario_title
from dqn_core.control.trials.signal_files import Origin, WriteSignals
from dqn_core.control.trials.signals import TIME, SignalRecorder, Signals, look_up
from dqn_core.control.trials.step_response import StepInfo, final_error, measured_part, step_responses, was_held_before
from dqn_core.envs.actions import random_actions
from dqn_core.envs.silence import SilenceWatch
from dqn_core.envs.simulator import blaming_simulator
from dqn_core.envs.spaces import MASK_KEY, Env, Spaces, as_array
from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
from dqn_core.seeds import derive_seed
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import POLICY, OwnController, StepResponse
from dqn_core.spec.task_arguments import STEP_FIGURES, Simulate
from dqn_core.text.csv_cells import write_csv_rows

logger = logging.getLogger(__name__)


class PlayedEpisode(NamedTuple):
    signals: Signals
    figures: Json
    steps: list[StepInfo]


class Player(NamedTuple):
    """Plays controllers on one open simulator, which messages call `name`."""

    env: Env
    name: str
    nominal: EnvSpec
    """The run's own simulator, of which `env` is a variant."""
    spaces: Spaces
    options: Simulate
    on_progress: Callable[[], None] = lambda: None

    def baseline(self, name: str) -> StartController:
        baseline, key = self.options.baselines[name], f"baselines.{name}"
        if isinstance(baseline, OwnController):
            return own_controller(baseline, self.env, key)
        return stepping(built_in_controller(baseline, self.nominal, self.env, key), self.env, key)

    def play(self, start: StartController, seed: int, max_steps: int) -> PlayedEpisode:
        env, recorder, total, length = self.env, SignalRecorder(self.env, self.spaces), 0.0, 0
        with blaming_simulator(self.name, "reset"):
            observation, info = env.reset(seed=seed)
            recorder.observe(observation, info := info or {})
        control, terminated, truncated = start(), False, False
        while not (terminated or truncated or length >= max_steps):
            measured = info.get("measured", recorder.latest)
            action = control(Reading(observation, measured, recorder.latest[TIME], info.get(MASK_KEY), info))
            with blaming_simulator(self.name, "step"):
                observation, returned, terminated, truncated, info = env.step(action)
                if not math.isfinite(reward := float(as_array(returned).item())):
                    raise SimulatorError(f"The simulator's reward is {reward}.")
                recorder.note_step(action, reward)
                recorder.observe(observation, info := info or {})
            total, length = total + reward, length + 1
            self.on_progress()
        episode = PlayedEpisode(recorder.signals(), figures.episode_figures(total, length, bool(terminated)), [])
        plant = env.unwrapped.plant if isinstance(env.unwrapped, PlantEnv) else None
        return _with_step_figures(episode, self.options.step_response, plant) if self.options.step_response else episode


def _with_step_figures(episode: PlayedEpisode, options: StepResponse, plant: Plant | None) -> PlayedEpisode:
    time, y, reference = measured_part(episode.signals, options)
    steps = step_responses(time, y, reference, options)
    if steps and steps[0].time == time[0] and was_held_before(episode.signals, options):
        del steps[0]
    found = episode.figures | figures.step_figures(steps)
    if len(y):
        since = time >= (steps[-1].time if steps and (reference[-2:] == steps[-1].final).all() else time[0])
        rows = np.isin(episode.signals[TIME], time[since])
        disturbances = [episode.signals[name][rows] for name in (plant.disturbances if plant else ())]
        last = final_error(y[since], reference[since], disturbances)
        found["steady_state_error_max"] = figures.worst([*(step.steady_state_error for step in steps), last])
    has_failed = plant and episode.figures["terminated"]
    return PlayedEpisode(episode.signals, found | dict.fromkeys(STEP_FIGURES if has_failed else ()), steps)


def simulate_scenario(
    policy: Policy,
    nominal: EnvSpec,
    options: Simulate,
    number: int,
    settings: Json,
    folder: Path,
    write: WriteSignals,
    on_progress: Callable[[], None] = lambda: None,
) -> Json:
    """Play a scenario and return its figures. Its plot and its table of step responses go to `folder`.

    `policy.spec` has the scenario's simulator and seed. One episode is held at a time, and one simulator is open: each
    controller gets a new one.
    """
    spec, plant = policy.spec, policy.spec.env.plant
    plot = SignalPlot(options, plant)
    found: dict[str, Json] = {}
    episodes = options.episodes or spec.eval.episodes
    max_steps = options.max_episode_steps or (plant.steps if plant else spec.eval.max_episode_steps)
    with atomic_file(folder / f"stepinfo-{number}.csv") if options.step_response else nullcontext() as table:
        if table:
            write_csv_rows(table, [(*Origin._fields, *StepInfo._fields)])
        for name in (POLICY, *options.baselines):
            with policy.env_factory.opened(raw=True) as env:
                player = Player(env, str(spec.env.name), nominal, policy.spaces, options, on_progress)
                start = policy_controller(policy) if name == POLICY else player.baseline(name)
                for index in range(episodes):
                    try:
                        episode = player.play(start, derive_seed(spec.seed, "simulate", index), max_steps)
                    except SimulatorError as error:
                        raise SimulatorError(f"Scenario {number}, {name}, episode {index}: {error}") from error
                    write(origin := Origin(name, number, index), episode.signals)
                    if table:
                        write_csv_rows(table, ((*origin, *step) for step in episode.steps))
                    plot.offer(origin, episode.signals, episode.figures, episode.steps)
                    found[name] = figures.combine([found[name], episode.figures]) if index else episode.figures
    plot.draw(folder / plot_name(number), scenario_title(number, settings))
    if found[POLICY].get("step_responses") == 0:
        logger.warning("%s has no step to measure: its reference moves to no level.", scenario_title(number, settings))
    unit = plant.unit_of(options.step_response.signal) if plant and options.step_response else None
    about: Json = {"settings": settings} | ({"unit": unit} if unit else {})
    return about | figures.with_baselines(found.pop(POLICY), found)


def check_scenario(player: Player) -> None:
    """Try two steps of each controller, so that a wrong name or a broken baseline shows before training does."""
    spaces, options, rng = player.spaces, player.options, np.random.default_rng(0)

    def any_action(reading: Reading) -> Any:
        action = random_actions(spaces.action, 1, rng, reading.mask[None] if spaces.masked else None)[0]
        return int(action) if isinstance(spaces.action, Discrete) else action

    try:
        for start in [lambda: any_action, *map(player.baseline, options.baselines)]:
            with SilenceWatch(player.name) as watch, watch.calling("reset or step"):
                signals = player.play(start, 0, 2).signals
            for signal in options.plot:
                look_up(signals, signal, "plot")
    except ControllerError as error:
        raise InputError(str(error)) from error
    except SimulatorError:
        pass  # the run meets it too, and records it as its failure
