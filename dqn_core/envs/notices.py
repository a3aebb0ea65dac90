"""Trying a simulator out before a run depends on it, to refuse it or to warn of it."""

import gymnasium as gym

from dqn_core.control.plants.env import PlantEnv
from dqn_core.envs.actions import refuse_huge_bounds
from dqn_core.envs.simulator import UNUSED_MASK, Simulator, blaming_simulator
from dqn_core.envs.stateful import refuse_memory, refuse_running_statistics


def notices_of(simulator: Simulator) -> list[str]:
    """Reset and step the simulator. Refuse one that would give wrong results, and return what is worth a warning."""
    env = layer = simulator.env
    refuse_huge_bounds(env.action_space)
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, gym.wrappers.RescaleAction):
            refuse_huge_bounds(layer.env.action_space)
        layer = layer.env
    simulator.start(0)
    found = [f"'{simulator.name}': {UNUSED_MASK}"] if simulator.has_unused_mask else []
    if isinstance(layer, PlantEnv) and layer.plant.compile and not layer.plant.fmu and layer.batch.obstacle:
        found.append(f"'{simulator.name}' cannot be compiled, so it runs in Python, slowly. {layer.batch.obstacle}.")
    masked = simulator.spaces.masked or simulator.has_unused_mask
    with blaming_simulator(simulator.name, "step"):
        refuse_running_statistics(env, masked)
        if wrapper := refuse_memory(env, masked):
            found.append(
                f"The wrapper {wrapper} draws random numbers that the episode's seed does not set, so a run cannot be "
                "repeated or resumed exactly. Draw them from self.np_random."
            )
    return found
