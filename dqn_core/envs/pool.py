"""Several environments, stepped together in this process or spread over worker processes."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol, Self

import cloudpickle

from dqn_core.envs.factory import Env
from dqn_core.envs.resumable import ResumableEnv, Step
from dqn_core.envs.spaces import Observation
from dqn_core.errors import InputError, SimulatorError

Calls = Mapping[int, tuple[Any, ...]]
"""The arguments of one method call, for each environment that is to get it."""


class Environments(Protocol):
    """What the training loop asks of its simulators. Each resets itself when an episode ends."""

    count: int

    def start(self) -> list[Observation]:
        """Begin the first episodes."""

    def begin_step(self, actions: Mapping[int, Any]) -> Callable[[], dict[int, Step]]:
        """Set the environments of these numbers going. The function that it returns waits for their results."""

    def state(self) -> list[dict[str, Any]]: ...

    def restore(self, states: Sequence[dict[str, Any]]) -> list[Observation | None]:
        """For each: None if it is back where it was, or else the first observation of a new episode."""

    def close(self) -> None: ...


class LocalEnvs:
    """Environments that live in this process."""

    def __init__(self, make_env: Callable[[], Env], seeds: Mapping[int, int]) -> None:
        self._envs = {index: ResumableEnv(make_env(), seed) for index, seed in seeds.items()}
        self._results: dict[int, Any] = {}

    def send(self, method: str, calls: Calls) -> None:
        self._results = {index: getattr(self._envs[index], method)(*calls[index]) for index in calls}

    def receive(self) -> dict[int, Any]:
        return self._results

    def close(self) -> None:
        for env in self._envs.values():
            env.close()


class _Worker:
    """Environments that live in a child process, which ends when its pipe closes, however the parent dies.

    `multiprocessing` would run the user's main script again in each child.
    """

    def __init__(self, make_env: Callable[[], Env], seeds: Mapping[int, int]) -> None:
        try:
            recipe = cloudpickle.dumps(make_env)
        except Exception as error:
            raise InputError(f"The simulator cannot be sent to a worker ({error}). Set env.workers to 0.") from error
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "dqn_core.envs.worker"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._write((sys.path, recipe, dict(seeds)))

    def send(self, method: str, calls: Calls) -> None:
        self._write((method, calls))

    def receive(self) -> dict[int, Any]:
        assert self._process.stdout
        try:
            reply: dict[int, Any] | Exception = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise SimulatorError(f"A simulator's worker process died, with exit code {self._process.wait()}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        try:
            self._process.communicate(timeout=2)
        except (subprocess.TimeoutExpired, OSError):
            self._process.kill()
            self._process.wait()

    def _write(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(OSError):  # `receive` reports a dead worker
            self._process.stdin.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
            self._process.stdin.flush()


class EnvPool:
    """One environment per seed. Results depend on the seeds alone, not on the number of workers."""

    def __init__(
        self, make_env: Callable[[], Env], seeds: Sequence[int], workers: int = 0, *, joins: bool = False
    ) -> None:
        """If it `joins`, this process steps a share too, instead of only waiting for its workers."""
        self.count = len(seeds)
        groups = min(workers + (joins or not workers), self.count)
        numbered = list(enumerate(seeds))
        self._groups = [  # this process comes last, so that the workers have their orders by then
            (_Worker if group < workers else LocalEnvs)(make_env, dict(numbered[group::groups]))
            for group in range(groups)
        ]

    def start(self) -> list[Observation]:
        return list(self._call("start", dict.fromkeys(range(self.count), ())).values())

    def step(self, actions: Mapping[int, Any]) -> dict[int, Step]:
        """Step the environments that have an action."""
        return self.begin_step(actions)()

    def begin_step(self, actions: Mapping[int, Any]) -> Callable[[], dict[int, Step]]:
        return self._begin("step", {index: (action,) for index, action in actions.items()})

    def state(self) -> list[dict[str, Any]]:
        return list(self._call("state", dict.fromkeys(range(self.count), ())).values())

    def restore(self, states: Sequence[dict[str, Any]]) -> list[Observation | None]:
        return list(self._call("restore", {index: (state,) for index, state in enumerate(states)}).values())

    def close(self) -> None:
        while self._groups:
            self._groups.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, calls: Calls) -> dict[int, Any]:
        return self._begin(method, calls)()

    def _begin(self, method: str, calls: Calls) -> Callable[[], dict[int, Any]]:
        groups = self._groups
        for number, group in enumerate(groups):
            group.send(method, {index: call for index, call in calls.items() if index % len(groups) == number})

        def finish() -> dict[int, Any]:
            results: dict[int, Any] = {}
            for group in groups:
                results |= group.receive()
            return {index: results[index] for index in calls}

        return finish
