"""One scenario: the policy and each baseline play the same episodes of one simulator."""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import Peaks, Status
from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials import figures
from dqn_core.control.trials.baselines import built_in_controller, tunes_itself, tuning_problem
from dqn_core.control.trials.bode import draw_bode
from dqn_core.control.trials.controllers import (
    ControllerError,
    Reading,
    StartController,
    observing,
    own_controller,
    policy_controller,
    stepping,
)
from dqn_core.control.trials.judging import Tally
from dqn_core.control.trials.margins import BrokenLoop, margins_of
from dqn_core.control.trials.measures import bounded_signals, check_requirements
from dqn_core.control.trials.played import PlayedEpisode, measure_episode
from dqn_core.control.trials.plot import bode_name, plot_name
from dqn_core.control.trials.scenario_log import scenario_log
from dqn_core.control.trials.side_by_side import play_side_by_side
from dqn_core.control.trials.signal_files import Origin, WriteSignals
from dqn_core.control.trials.signals import TIME, SignalRecorder, Signals, look_up
from dqn_core.control.trials.tables import scenario_title
from dqn_core.envs.actions import random_actions
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.silence import SilenceWatch
from dqn_core.envs.simulator import blaming_simulator
from dqn_core.envs.spaces import MASK_KEY, Env, Spaces, as_array
from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.controller import Controller
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.seeds import derive_seed
from dqn_core.spec.controller import loops_as_written
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.model import Spec
from dqn_core.spec.plant import Plant
from dqn_core.spec.simulation import POLICY, OwnController
from dqn_core.spec.task_arguments import Simulate

logger = logging.getLogger(__name__)


class Player(NamedTuple):
    """Plays controllers on one open simulator, which messages call `name`."""

    env: Env
    name: str
    nominal: EnvSpec
    """The run's own simulator, of which `env` is a variant."""
    spaces: Spaces
    options: Simulate
    on_progress: Callable[[], None] = lambda: None

    @property
    def plant(self) -> Plant | None:
        return self.env.unwrapped.plant if isinstance(self.env.unwrapped, PlantEnv) else None

    def baseline(self, name: str) -> StartController:
        baseline, key = self.options.baselines[name], f"baselines.{name}"
        if isinstance(baseline, OwnController):
            return own_controller(baseline, self.env, key)
        return self.starting(built_in_controller(baseline, self.nominal, self.env, key), key)

    def controller(self, name: str, policy: Policy | None = None) -> Controller | None:
        """The `Controller` of the policy or of a built-in baseline. A user's own baseline has none."""
        if policy and name == POLICY:
            return policy_controller(policy, self.nominal)
        if isinstance(baseline := self.options.baselines[name], OwnController):
            return None
        return built_in_controller(baseline, self.nominal, self.env, f"baselines.{name}")

    def starting(self, controller: Controller, key: str) -> StartController:
        return (
            stepping(controller, self.env, key)
            if controller.conditioning
            else observing(controller, self.spaces.masked)
        )

    def episodes(
        self, name: str, controller: Controller | None, seeds: list[int], max_steps: int
    ) -> Iterator[PlayedEpisode]:
        """Play an episode for each seed, with `controller`, or else with the user's own baseline of that name."""
        start = self.starting(controller, f"baselines.{name}") if controller else self.baseline(name)
        if not (controller and (batch := self._compiled_batch(controller))):
            yield from (self.play(start, seed, max_steps) for seed in seeds)
            return
        played = play_side_by_side(batch, controller, seeds, max_steps, self.on_progress)
        is_explained = False
        for seed, (signals, total, status, parameters, peaks) in zip(seeds, played, strict=True):
            if status == Status.BROKEN and not is_explained:  # alone, it says what went wrong
                yield (episode := self.play(start, seed, max_steps))
                is_explained = bool(episode.breakdown)
            else:
                has_failed = status in (Status.FAILED, Status.BROKEN)
                yield self._measured(signals, total, len(signals[TIME]) - 1, has_failed, parameters, peaks)

    def _compiled_batch(self, controller: Controller) -> PlantBatch | None:
        """The simulator for many episodes at once, if it is a compiled plant that gives all that `controller` reads."""
        env = self.env
        if not (isinstance(env, PlantEnv) and controller.conditioning and not env.batch.obstacle):
            return None
        return env.batch if set(controller.measured_names) <= set(env.plant.measured) else None

    def play(self, start: StartController, seed: int, max_steps: int) -> PlayedEpisode:
        """Play one episode. Under requirements, a plant that runs away fails the episode, and not the trial."""
        env, recorder, total, length = self.env, SignalRecorder(self.env, self.spaces), 0.0, 0
        with blaming_simulator(self.name, "reset"):
            observation, info = env.reset(seed=seed)
            recorder.observe(observation, info := info or {})
        control, terminated, truncated = start(), False, False
        parameters = info.get("parameters", {}) if self.plant else {}
        while not (terminated or truncated or length >= max_steps):
            measured = info.get("measured", recorder.latest)
            action = control(Reading(observation, measured, recorder.latest[TIME], info.get(MASK_KEY), info))
            try:
                with blaming_simulator(self.name, "step"):
                    observation, returned, terminated, truncated, info = env.step(action)
                    if not math.isfinite(reward := float(as_array(returned).item())):
                        raise SimulatorError(f"The simulator's reward is {reward}.")
                    recorder.note_step(action, reward)
                    recorder.observe(observation, info := info or {})
            except SimulatorError as error:
                if not (self.plant and self.options.requirements):
                    raise
                failed = self._measured(recorder.signals(), total, length, True, parameters, {})
                return failed._replace(breakdown=str(error))
            total, length = total + reward, length + 1
            self.on_progress()
        peaks = env.unwrapped.peaks() if isinstance(env.unwrapped, PlantEnv) else {}
        return self._measured(recorder.signals(), total, length, bool(terminated), parameters, peaks)

    def _measured(
        self, signals: Signals, total: float, length: int, terminated: bool, parameters: dict[str, float], peaks: Peaks
    ) -> PlayedEpisode:
        found = figures.episode_figures(total, length, terminated)
        return measure_episode(signals, found, parameters, peaks, self.options, self.plant)


def episode_seed(seed: int, episode: int) -> int:
    """The seed of an episode, which is the same for every controller and in every scenario with this `seed`."""
    return derive_seed(seed, "simulate", episode)


def simulate_scenario(
    spec: Spec,
    policy: Policy | None,
    nominal: EnvSpec,
    options: Simulate,
    number: int,
    settings: Json,
    folder: Path,
    write: WriteSignals,
    on_progress: Callable[[], None] = lambda: None,
) -> Json:
    """Play a scenario and return its figures. Its plots and its table of step responses go to `folder`.

    `spec` has the scenario's simulator and seed. Without a policy, the baselines alone play. One simulator is open at
    a time: each controller gets a new one.
    """
    plant, factory = spec.env.plant, policy.env_factory if policy else EnvFactory(spec.env)
    if plant and (bounded := bounded_signals(options, plant)):
        factory = EnvFactory(spec.env.model_copy(update={"plant": plant.with_peaks(bounded)}))
    spaces, names = policy.spaces if policy else factory.spaces(), [*([POLICY] if policy else []), *options.baselines]
    found: dict[str, Json] = {}
    loops: dict[str, dict[str, BrokenLoop]] = {name: {} for name in names}
    seeds = [episode_seed(spec.seed, index) for index in range(options.episodes or spec.eval.episodes)]
    max_steps = options.max_episode_steps or (plant.steps if plant else spec.eval.max_episode_steps)
    played = plant and plant.with_parameters(spec.env.kwargs)
    with scenario_log(folder, number, options, played, write) as log:
        for name in names:
            with factory.opened(raw=True) as env:
                player = Player(env, str(spec.env.name), nominal, spaces, options, on_progress)
                controller = player.controller(name, policy)
                margins = None
                if plant and controller:
                    steps = min(max_steps, spec.env.max_episode_steps or max_steps)
                    margins, loops[name] = margins_of(env, controller, steps, on_progress)
                episodes, tally = player.episodes(name, controller, seeds, max_steps), Tally(options, played, margins)
                for index, seed in enumerate(seeds):
                    try:
                        episode = next(episodes)
                    except SimulatorError as error:
                        raise SimulatorError(f"Scenario {number}, {name}, episode {index}: {error}") from error
                    log.add(Origin(name, number, index), seed, episode, tally)
                    found[name] = figures.combine([found[name], episode.figures]) if index else episode.figures
                found[name] = found[name] | tally.figures()
                if plant and controller and controller.loops and controller.input_names == list(plant.inputs):
                    found[name] |= {"loops": loops_as_written(controller.loops, plant.errors)}
    log.plot.draw(folder / plot_name(number), scenario_title(number, settings))
    draw_bode(folder / bode_name(number), loops)
    if found[names[0]].get("step_responses") == 0:
        logger.warning("%s has no step to measure: its reference moves to no level.", scenario_title(number, settings))
    unit = plant.unit_of(options.step_response.signal) if plant and options.step_response else None
    about: Json = {"settings": settings} | ({"unit": unit} if unit else {})
    return about | figures.with_baselines(found.pop(POLICY, {}), found)


def check_scenario(player: Player) -> None:
    """Try two steps of each controller, so that a wrong name or a broken baseline shows before training does."""
    spaces, options, rng = player.spaces, player.options, np.random.default_rng(0)

    def any_action(reading: Reading) -> Any:
        action = random_actions(spaces.action, 1, rng, reading.mask[None] if spaces.masked else None)[0]
        return int(action) if isinstance(spaces.action, Discrete) else action

    for name, baseline in options.baselines.items():
        if tunes_itself(baseline):
            tuning_problem(baseline, player.nominal, f"baselines.{name}")
    ready = [name for name, baseline in options.baselines.items() if not tunes_itself(baseline)]
    try:
        for start in [lambda: any_action, *map(player.baseline, ready)]:
            with SilenceWatch(player.name) as watch, watch.calling("reset or step"):
                signals = player.play(start, 0, 2).signals
            for signal in options.plot:
                look_up(signals, signal, "plot")
            check_requirements(options, player.plant, signals)
    except ControllerError as error:
        raise InputError(str(error)) from error
    except SimulatorError:
        pass  # the run meets it too, and records it as its failure
