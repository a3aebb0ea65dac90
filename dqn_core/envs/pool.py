"""Several environments, stepped together in this process or spread over worker processes."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.groups import Calls, EnvGroup, Recipe, Results
from dqn_core.envs.history import ACTION_HISTORY_BYTES, VECTOR_HISTORY_BYTES, History, pack, unpack
from dqn_core.envs.lockstep import Lockstep, Stretch, lockstep_class
from dqn_core.envs.silence import SilenceWatch
from dqn_core.envs.simulator import Reset, Step
from dqn_core.envs.spaces import Env, Observation
from dqn_core.envs.worker import Worker
from dqn_core.errors import InputError, SimulatorError

logger = logging.getLogger(__name__)

MAX_RESTARTS = 10
"""The limit on restarts in a row, with no step between them."""
_BUILDING_SECONDS = 60.0  # beyond `env.timeout_seconds`, for a worker's imports
_WORDS = {"build": "construction", "start": "reset", "notices": "step"}


class Environments(Protocol):
    """What the training loop asks of its simulators. Each resets itself when an episode ends."""

    count: int
    restarts: int
    """How often a simulator that failed was built anew."""

    def start(self) -> list[Observation]:
        """Begin the first episodes."""

    def begin_step(self, actions: Mapping[int, Any]) -> Callable[[], dict[int, Step | Reset]]:
        """Set the environments of these numbers going. The function that it returns waits for their results."""

    @property
    def lockstep(self) -> Lockstep | None:
        """What steps all environments together at a small part of the cost, if they allow it."""

    def recover(self, actions: np.ndarray, stretch: Stretch) -> dict[int, Step | Reset]:
        """Finish the step of `lockstep` in which a simulator has failed, as one of `begin_step` would be finished."""

    def state(self) -> dict[str, Any]:
        """The state after the last step that all environments completed, even if one has failed since."""

    def restore(self, state: dict[str, Any]) -> list[Observation | None]:
        """Restore each environment. Return None if it is back where it was, or else a new episode's observation."""

    def close(self) -> None: ...


class EnvPool:
    """One environment per seed. Results depend on the seeds alone, not on the number of workers."""

    def __init__(
        self,
        factory: EnvFactory,
        seeds: Sequence[int],
        workers: int | None = 0,
        *,
        joins: bool = False,
        make_env: Callable[[], Env] | None = None,
        on_silence: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        """With `joins`, this process steps a share of the environments too, instead of only waiting for its workers.

        With `workers` None it steps them all, even though it then cannot enforce `env.timeout_seconds`.
        """
        self.count, self.restarts = len(seeds), 0
        self._spec, self._recipe = factory.spec, Recipe(factory, make_env)
        if self._spec.timeout_seconds and workers is not None:  # only another process can be ended
            workers, joins = max(workers, 1), False
        workers = workers or 0
        if workers > 1 and not make_env:
            factory.check_count()  # a resume may have changed them
        groups = min(workers + (joins or not workers), self.count)
        self._shares = [range(number, self.count, groups) for number in range(groups)]
        self._groups: list[Worker | EnvGroup] = []
        self._waiting_for: Worker | None = None
        self._lockstep: Lockstep | None = None
        self._failures = [0] * self.count
        self.watch = SilenceWatch(
            self._spec.name, lambda: self._waiting_for.kill() if self._waiting_for else None, on_silence
        )
        try:
            for number, share in enumerate(self._shares):  # this process comes last, so the workers have their orders
                self._groups.append((Worker if number < workers else EnvGroup)(self._recipe, share))
            self.spaces, self._is_vector = self._checked(self._call("build", dict.fromkeys(range(self.count), ())))[0]
        except BaseException:
            self.close()
            raise
        max_bytes = VECTOR_HISTORY_BYTES // self.count if self._is_vector else ACTION_HISTORY_BYTES
        self._histories = [History(seed, self.spaces.action_field, max_bytes) for seed in seeds]

    def start(self) -> list[Observation]:
        return list(self._start(range(self.count)).values())

    def step(self, actions: Mapping[int, Any]) -> dict[int, Step | Reset]:
        """Step the environments that have an action."""
        return self.begin_step(actions)()

    def begin_step(self, actions: Mapping[int, Any]) -> Callable[[], dict[int, Step | Reset]]:
        self._pause()
        receive = self._begin("step", {i: (action, self._histories[i].due_seed) for i, action in actions.items()})
        return lambda: self._record(actions, receive())

    @cached_property
    def lockstep(self) -> Lockstep | None:
        group = self._groups[0]
        if len(self._groups) == 1 and isinstance(group, EnvGroup) and not self._is_vector:
            kind = lockstep_class(group.simulators[0], self._spec)
            self._lockstep = kind(group.simulators, self._histories, self.watch) if kind else None
        return self._lockstep

    def recover(self, actions: np.ndarray, stretch: Stretch) -> dict[int, Step | Reset]:
        self._pause()
        return self._record(dict(enumerate(actions)), stretch.failed)

    def notices(self) -> list[str]:
        """What the user should be told about the simulator. Call it before `start`."""
        return list(self._checked(self._call("notices", {0: ()}))[0])

    def state(self) -> dict[str, Any]:
        self._pause()
        return pack(self._histories, self.spaces.action_field)

    def restore(self, state: dict[str, Any]) -> list[Observation | None]:
        """Replay each environment's recent actions. An error counts only if it had not already gone another way."""
        self._pause()
        stored, histories = unpack(state), self._histories
        on_track = [index for index, each in enumerate(stored) if each["actions"] is not None]
        for history, each in zip(histories, stored, strict=True):
            history.seedings = each["seedings"] - 1
        step = 0
        moving: Results = self._start(on_track) if len(on_track) == self.count or not self._is_vector else {}
        lost = set(range(self.count)) - set(moving)
        try:
            while moving and not (lost and self._is_vector):
                actions = {}
                for index in moving:
                    history, each = histories[index], stored[index]
                    is_back = step == len(each["actions"])
                    mark = each["trail"][2 * step : 2 * step + 2]
                    if history.seedings != each["seedings"] or (mark and mark != history.trail[-2:]):
                        lost.add(index)
                    elif not is_back:
                        actions[index] = each["actions"][step]
                    elif history.digest != each["digest"]:
                        lost.add(index)
                moving, step = dict(self.step(actions)) if actions and not (lost and self._is_vector) else {}, step + 1
        except SimulatorError as error:
            raise SimulatorError(
                f"{error} This happened while it repeated its recent actions, to get back to where it was. Nothing "
                "has changed. To go on with a new episode if it fails again, add `--set env.on_error=restart`."
            ) from error
        lost = set(range(self.count)) if lost and self._is_vector else lost
        for index in lost:
            histories[index].seedings = max(histories[index].seedings, stored[index]["seedings"])
        first = self._start(sorted(lost))
        return [first.get(index) for index in range(self.count)]

    def close(self) -> None:
        try:
            while self._groups:
                with self.watch.calling("close"):
                    self._groups.pop().close()
        finally:
            self.watch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pause(self) -> None:
        if self._lockstep and self._lockstep.pause():
            self._failures = [0] * self.count

    def _record(self, actions: Mapping[int, Any], results: Results) -> dict[int, Step | Reset]:
        """Add a step to the histories. Simulators that have failed in it are restarted, if the spec says so."""
        failed = {index: error for index, error in results.items() if isinstance(error, SimulatorError)}
        if failed and self._spec.on_error == "fail":
            raise next(iter(failed.values()))
        restarted = self._restart(failed) if failed else {}
        for index, action in actions.items():
            if index not in restarted:
                self._failures[index] = 0
                history = self._histories[index]
                (history.add if self._is_vector else history.add_or_begin)(action, results[index])
        for index, first in restarted.items():
            ending = vars(failed[index]).get("step") if index in failed and not self._is_vector else None
            if ending:
                self._failures[index] = 0
            results[index] = ending._replace(observation=first) if ending else Reset(first, failed=True)
        return results

    def _start(self, indices: Iterable[int]) -> dict[int, Observation]:
        self._pause()
        results = self._call("start", {index: (self._histories[index].next_seed,) for index in indices})
        if self._spec.on_error == "fail":
            self._checked(results)
        failed = {index: error for index, error in results.items() if isinstance(error, SimulatorError)}
        for index, observation in results.items():
            if index not in failed:
                self._histories[index].begin(observation)
        return results | self._restart(failed) if failed else results

    def _restart(self, failed: dict[int, SimulatorError]) -> dict[int, Observation]:
        """Build those simulators anew, with all others that shared a worker which has died."""
        for error in {id(error): error for error in failed.values()}.values():
            if max(self._failures[index] for index in failed) >= MAX_RESTARTS:
                raise SimulatorError(
                    f"{error} It has failed after each of {MAX_RESTARTS} restarts in a row."
                ) from error
            self.restarts += 1
            logger.warning("%s It is restarted, with a new episode.", error)
        indices = set(failed)
        for number, share in enumerate(self._shares):
            if any(vars(failed[index]).get("is_dead") for index in share if index in failed):
                self._groups[number].close()
                self._groups[number] = Worker(self._recipe, share)
                indices.update(share)
        for index in indices:
            self._failures[index] += 1
        try:
            self._checked(self._call("build", dict.fromkeys(sorted(indices), ())))
        except (InputError, SimulatorError) as error:  # it was built before, so this is no fault of the spec's
            again = error if isinstance(error, SimulatorError) else SimulatorError(str(error))
            return self._restart(dict.fromkeys(indices, again))
        return self._start(sorted(indices))

    @staticmethod
    def _checked(results: Results) -> Results:
        for result in results.values():
            if isinstance(result, SimulatorError):
                raise result
        return results

    def _call(self, method: str, calls: Calls) -> Results:
        return self._begin(method, calls)()

    def _begin(self, method: str, calls: Calls) -> Callable[[], Results]:
        groups, word = self._groups, _WORDS.get(method, method)
        results: Results = {}
        sent: list[tuple[Worker, Calls]] = []
        for number, group in enumerate(groups):
            share = calls if len(groups) == 1 else {i: call for i, call in calls.items() if i % len(groups) == number}
            if share and isinstance(group, Worker):
                group.send(method, share)
                sent.append((group, share))
            elif share and isinstance(group, EnvGroup):
                self.watch.begin(word)
                try:
                    results = group.call(method, share)
                finally:
                    self.watch.end()

        def finish() -> Results:
            refusal = None
            for worker, share in sent:
                try:
                    results.update(self._receive(worker, method, share))
                except InputError as error:  # the other workers' replies must not be left in their pipes
                    refusal = error
            if refusal:
                raise refusal
            return {index: results[index] for index in calls} if sent else results

        return finish

    def _receive(self, worker: Worker, method: str, share: Calls) -> Results:
        word, timeout = _WORDS.get(method, method), self._spec.timeout_seconds
        if timeout:  # a worker steps its environments in turn
            turns = {"notices": 100}.get(method, 1) * (1 if method == "step" and self._is_vector else len(share))
            timeout = timeout * turns + _BUILDING_SECONDS * (method == "build")
        self._waiting_for = worker
        with self.watch.calling(word, timeout):
            results = worker.receive()
        if results is not None:
            return results
        name = self._spec.name
        if self.watch.timed_out:
            error = SimulatorError(
                f"The simulator '{name}' did not answer its {word} within env.timeout_seconds, "
                f"{self._spec.timeout_seconds:g} s, and was ended."
            )
        else:
            error = SimulatorError(f"The worker process died {worker.cause_of_death()}, in the {word} of '{name}'.")
        vars(error)["is_dead"] = True
        return dict.fromkeys(share, error)
