"""A trained policy as a `Controller`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.policy.controller import Controller, Law
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.plant import Plant

if TYPE_CHECKING:
    from dqn_core.policy.policy import Policy


class NetworkLaw(Law):
    """A policy's network, with a frame stack and a recurrent state that are this law's own."""

    def __init__(self, policy: "Policy") -> None:
        self.policy = policy

    def reset(self, inputs: np.ndarray) -> None:
        self._actor = self.policy.new_actor(len(inputs))

    def act(self, observations: np.ndarray, first: bool) -> np.ndarray:
        self._actor.observe(slice(None), {OBSERVATION: observations}, first=first)
        return self.policy.act_for(self._actor)

    def act_on(self, observation: Any, mask: Any, first: bool) -> Any:
        return self.policy.act_with(self._actor, observation, mask, first=first)

    def memory(self) -> list[np.ndarray]:
        return self._actor.carried()


def network_controller(policy: "Policy", plant: Plant | None) -> Controller:
    """The policy's whole controller for `plant`, or without one, a controller that takes observations."""
    if not plant:
        return Controller(NetworkLaw(policy))
    loops = () if policy.network.pid is None else policy.network.pid.loops()
    return Controller(NetworkLaw(policy), conditioning_of(plant), plant.measured, list(plant.inputs), loops)


def bare_plant(env: EnvSpec) -> Plant | None:
    """The simulator's plant with `env.kwargs`, unless it has wrappers, which may change any signal."""
    return env.plant.with_parameters(env.kwargs) if env.plant and not env.wrappers else None
