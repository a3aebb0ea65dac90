"""The environments that one process steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium.vector import VectorEnv

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.notices import notices_of
from dqn_core.envs.simulator import Reset, Simulator, blaming_simulator, close_simulator
from dqn_core.envs.spaces import Env
from dqn_core.envs.vector import Members
from dqn_core.errors import SimulatorError

Calls = Mapping[int, tuple[Any, ...]]
"""The arguments of one method call, for each environment that is to get it."""
Results = dict[int, Any]
"""What a call returned in each environment, or its `SimulatorError`."""


class Recipe(NamedTuple):
    """How to make the environments, in a form that can be sent to a worker."""

    factory: EnvFactory
    make_env: Callable[[], Env] | None = None
    """Makes each environment in place of the factory. A `VectorEnv` is stepped as a whole only without this."""


class EnvGroup:
    def __init__(self, recipe: Recipe, indices: Sequence[int]) -> None:
        self._recipe, self._factory, self._indices = recipe, recipe.factory, list(indices)
        self.simulators: dict[int, Simulator] = {}
        self._members: Members | None = None

    def call(self, method: str, calls: Calls) -> Results:
        """Call `build`, `start`, `step` or `notices` on each environment in `calls`."""
        if method == "build":
            return self._build(list(calls))
        if self._members and method != "notices":
            try:
                return self._call_vector(self._members, method, calls)
            except SimulatorError as error:
                return dict.fromkeys(calls, error)
        results: Results = {}
        for index, arguments in calls.items():
            simulator = self.simulators[index]
            try:
                results[index] = (
                    notices_of(simulator) if method == "notices" else getattr(simulator, method)(*arguments)
                )
            except SimulatorError as error:
                results[index] = error
        return results

    def close(self, indices: Sequence[int] | None = None) -> None:
        if self._members:
            members, self._members = self._members, None
            self.simulators.clear()
            close_simulator(members.vector, self._factory.spec.name)
        for index in self._indices if indices is None else indices:
            if simulator := self.simulators.pop(index, None):
                close_simulator(simulator.env, simulator.name)

    def _build(self, indices: list[int]) -> Results:
        """Make the environments anew. Each result is the spaces, and whether they are one `VectorEnv`."""
        self.close(indices)
        for index in indices:
            if index not in self.simulators:
                self.simulators[index] = Simulator(self._make(index), self._factory.spec)
        return {index: (self.simulators[index].spaces, bool(self._members)) for index in indices}

    def _make(self, index: int) -> Env:
        factory, count = self._factory, len(self._indices)
        if self._recipe.make_env:
            return self._recipe.make_env()
        if not self._members and isinstance(env := factory.build(count=count), VectorEnv):
            self._members = Members(env)
        return factory.wrap(self._members.envs[self._indices.index(index)] if self._members else env)  # type: ignore[arg-type]

    def _call_vector(self, members: Members, method: str, calls: Calls) -> Results:
        first_arguments = [calls[index][0] for index in self._indices]
        with blaming_simulator(self._factory.spec.name, "reset" if method == "start" else "step"):
            if method == "start":
                members.reset(first_arguments[0])
            else:
                members.step(first_arguments)
        results: Results = {}
        for index, member, argument in zip(self._indices, members.envs, first_arguments, strict=True):
            simulator = self.simulators[index]
            if method == "start":
                results[index] = simulator.start(argument)
            else:
                results[index] = Reset(simulator.start(None)) if member.result is None else simulator.step(argument)
        return results
