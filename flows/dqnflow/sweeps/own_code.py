"""Handing the user's code to a sweep's runs: modules as the sweep pinned them, and what a script has defined."""

import importlib
from functools import partial

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration

from dqn_core.errors import InputError
from dqn_core.own_code.pins import PINS
from dqn_core.own_code.references import OBJECT
from dqn_core.own_code.values import SCRIPT
from dqn_core.processes.packing import pack
from dqn_core.spec.edges import texts_in
from dqn_core.spec.model import Spec


def packed_code(spec: Spec) -> bytes:
    """The pickle of a function that gives another process the code of this spec, which the caller has pinned."""
    texts = texts_in(spec.to_json() | {"description": None})
    registrations = [] if spec.env.registration else [gym.registry[text] for text in texts if text in gym.registry]
    texts += [each.entry_point for each in registrations if isinstance(each.entry_point, str)]
    loaded = [name for name, module in PINS.modules.items() if module.module]
    try:
        references = [text for text in texts if text.startswith((f"{OBJECT}:", f"{SCRIPT}:"))]
        return pack(partial(_take_over, loaded, registrations), references)
    except Exception as error:
        raise InputError(f"The run's code cannot be sent to its process ({error}). Define it in a module.") from error


def _take_over(modules: list[str], registrations: list[Registration]) -> None:
    for module in ("dqn_core.envs", *modules):  # they may register ids
        importlib.import_module(module)
    for registration in registrations:
        gym.registry.setdefault(registration.id, registration)
