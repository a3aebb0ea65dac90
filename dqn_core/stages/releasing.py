"""What an export takes from its run: the controller as trials played it, their verdict, and one of their episodes."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dqn_core.control.plants.env import PlantEnv
from dqn_core.control.trials.scenario import episode_seed
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.export import export_policy
from dqn_core.policy.export.release import TrialEpisode
from dqn_core.policy.export.replay import MAX_SAMPLES
from dqn_core.policy.file import PolicyFile
from dqn_core.policy.network_law import bare_plant
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.runs.signoff import condition_line, pass_rate_line, requirement_rows, result_word
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import stage_spec

logger = logging.getLogger(__name__)


class RunExport:
    """Writes one of a run's policies, in any format."""

    def __init__(
        self,
        policy: Policy,
        spec: Spec,
        file: PolicyFile,
        outputs: Mapping[str, Any],
        conditions: Sequence[Json],
        caution: str | None = None,
    ) -> None:
        """`spec` is the run's, `outputs` are its stages', and `conditions` are those of the gates on this policy."""
        if bare_plant(spec.env) and bare_plant(policy.spec.env):  # a trial plays the run's own rate limits
            own = policy.spec.model_copy(update={"env": spec.env})
            policy = Policy(own, Spaces.from_json(file.spaces), file.weights)
        self._policy, self._spec, self._caution = policy, spec, caution
        self._stages = [name for name in spec.graph.order if spec.pipeline[name].simulates]
        found = {name: outputs.get(name) or {} for name in self._stages}
        self._trials = {name: each for name, each in found.items() if each.get("weights_sha256") == file.sha256}
        self._verdict = list(self._verdict_lines(conditions)) or ["No requirement or gate has judged this policy."]

    def write(self, path: Path, format: str, on_progress: Callable[[], None] = lambda: None) -> Json:
        episode = self._episode(on_progress) if format == "c" and bare_plant(self._policy.spec.env) else None
        return export_policy(self._policy, path, format, caution=self._caution, verdict=self._verdict, episode=episode)

    def _verdict_lines(self, conditions: Sequence[Json]) -> Iterator[str]:
        """What judged these very weights. Under a caution no pass releases them, so only failures are shown."""
        for name, outputs in self._trials.items():
            if "passed" in outputs and not (self._caution and outputs["passed"]):
                yield f"Trial '{name}' {result_word(outputs['passed'])}. {pass_rate_line(outputs)}"
                rows = requirement_rows(outputs)
                widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
                yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        if shown := [each for each in conditions if not (self._caution and each["passed"])]:
            yield "The conditions for shipping it:"
            yield from dict.fromkeys(f"  {condition_line(each)}" for each in shown)
        elif self._caution:
            yield "No gate has released this policy."

    def _episode(self, on_progress: Callable[[], None]) -> TrialEpisode | None:
        """The first episode of the trial or, in a run without one, of the plant itself."""
        spec, title = self._spec, "an episode of the plant"
        for name in (list(self._trials) or self._stages)[-1:]:
            scenarios = (stage_spec(spec, spec.graph.phases[-1], name, c) for c in spec.pipeline[name].combinations)
            number, spec = next(((n, each) for n, each in enumerate(scenarios) if self._suits(each)), (None, spec))
            title = title if number is None else f"episode 0 of scenario {number} of trial '{name}'"
        try:
            with EnvFactory(spec.env).opened(raw=True) as env:
                assert isinstance(env.unwrapped, PlantEnv)
                return TrialEpisode(title, *self._play(env.unwrapped, episode_seed(spec.seed, 0), on_progress))
        except (InputError, SimulatorError) as error:  # an export can be written where its simulator cannot be built
            logger.warning("The C code comes without a test program, since the plant cannot be played: %s", error)
            return None

    def _suits(self, scenario: Spec) -> bool:
        ours, theirs = self._policy.spec.env.plant, bare_plant(scenario.env)
        return bool(ours and theirs and (ours.sample_time, ours.measured) == (theirs.sample_time, theirs.measured))

    def _play(self, env: PlantEnv, seed: int, on_progress: Callable[[], None]) -> tuple[np.ndarray, np.ndarray]:
        """The inputs at the start of a closed-loop episode, and its readings."""
        controller, readings, is_over = self._policy.controller(), list[list[float]](), False
        _, info = env.reset(seed=seed)
        controller.reset(inputs=(inputs := env.asked_inputs()))
        with suppress(SimulatorError):  # a plant that runs away ends its episode
            while not is_over and len(readings) < MAX_SAMPLES:
                readings.append([info["measured"][name] for name in controller.measured_names])
                _, _, has_failed, has_ended, info = env.step(controller.step(readings[-1]))
                is_over = has_failed or has_ended
                on_progress()
        return np.array(list(inputs.values())), np.array(readings)
