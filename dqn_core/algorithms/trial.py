"""Trying a user's algorithm on made-up transitions, so that its faults show before a run exists.

Three instances get the same rounds. Two show what is reproducible. The third is saved and loaded after each round,
and must not differ from them. A class that asks to be captured must also match a fourth, which is not.
"""

import difflib
import inspect
import logging
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dqn_core.algorithms.base import BaseAlgorithm
from dqn_core.algorithms.build import algorithm_class, build_network, experience_class, make_setup
from dqn_core.algorithms.protocol import Algorithm, Experience, Setup, Transitions
from dqn_core.algorithms.random_data import in_trial, random_observations, random_transitions, with_trial_batches
from dqn_core.algorithms.user import UserAlgorithm, blaming, checked_actions, checked_values
from dqn_core.capture.capture import Captured
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tensors import load_weights, to_array, weights_of
from dqn_core.networks.tower import Tower
from dqn_core.spec.model import Spec

logger = logging.getLogger(__name__)

_ROUNDS = 4
_LEAP = 10**7
_UPDATES_PER_ROUND = 2
_MAX_BATCH = 32
_MAX_DEPTH = 12
_FUNCTIONS: Any = (FunctionType, classmethod, staticmethod)
_NOTES = ("unrestored", "reset", "doubts", "mistakes")

Snapshot = dict[str, Any]
"""Comparable values, by the Python expression that leads to each."""


def try_algorithm(spec: Spec, spaces: Spaces) -> None:
    """Raise `InputError` if the algorithm fails, is not reproducible, or would not resume exactly."""
    _check_experience(spec)
    setup, name = make_setup(with_trial_batches(spec, _MAX_BATCH), spaces), spec.agent.kind
    logger.info("Trying '%s' on random transitions first. Its breakpoints and prints fire in this trial too.", name)
    with in_trial(name):
        first, second, resumed = (_play(setup, resuming=resuming) for resuming in (False, False, True))
        eager = _play(replace(setup, kernels=None), resuming=False) if setup.capabilities.capture else first
        grouped = _play(setup, resuming=False, grouped=True) if setup.capabilities.can_group_updates else first
    unsteady = _differences(first, second)
    if results := [key for key in unsteady if not key.startswith("self.")]:
        raise InputError(
            f"agent.kind: '{name}' is not reproducible: with the same seed and data, {results[0]} differed. Draw "
            "random numbers from torch, from the rng that act is given, or from a generator seeded with spec.seed."
        )
    if frozen := [key for key in _differences(first, eager) if key in first.keys() - {*unsteady, "self._kernels"}]:
        raise InputError(
            f"agent.kind: '{name}' sets capture, but {frozen[0]} then differed from that of its own code. Capture "
            "freezes Python values, such as self.updates: pass them as tensors in batch.extra, or unset capture."
        )
    if grouped["the weights"] != first["the weights"]:
        raise InputError(
            f"agent.kind: '{name}' declares grouped_updates, but two updates in one call of update gave other weights "
            "than in two. Take grouped_updates out of its capabilities."
        )
    # What the constructor sets and a load does not bring back is lost, even if no result has shown it yet.
    reset = [key for key in resumed["reset"] if key not in unsteady]
    if lost := reset or [key for key in _differences(first, resumed) if key not in unsteady]:
        causes = [key for key in lost if key in resumed["unrestored"]] or lost
        attributes = dict.fromkeys(".".join(key.partition("[")[0].split(".")[:2]) for key in causes)
        raise InputError(
            f"agent.kind: the state of '{name}' does not survive a save and a load: "
            f"{', '.join(list(attributes)[:4])} then differed. Return all that changes during training from state(), "
            "and restore it in load_state()."
        )
    if mistakes := [*_near_misses(algorithm_class(spec)), *first["mistakes"]]:
        raise InputError(f"agent.kind: '{name}' {mistakes[0]}.")
    for doubt in first["doubts"]:
        logger.warning("In a trial of '%s', %s.", name, doubt)


def _check_experience(spec: Spec) -> None:
    """Refuse an `experience_class` that lacks a method. It would inherit an empty one, and the run would end well."""
    found: Any = experience_class(spec)
    subject = f"agent.kind: the experience_class of '{spec.agent.kind}'"
    if Experience not in getattr(found, "__mro__", ()):
        raise InputError(f"{subject} must subclass dqn_core.algorithms.Experience.")
    for method in ("draw", "batches", "state", "load_state"):
        if getattr(found, method) is getattr(Experience, method):
            raise InputError(f"{subject} lacks {method}.")
    if spec.replay.prioritized and found.reprioritize is Experience.reprioritize:
        raise InputError(f"{subject} lacks reprioritize, so replay.prioritized would do nothing. Set that to null.")


def _near_misses(found: Any) -> Iterator[str]:
    """Methods that look like a misspelt override, and that nothing in the class's module calls."""
    hooks = {hook for base in found.__mro__ if base.__module__.startswith("dqn_core.") for hook in vars(base)}
    hooks = {hook for hook in hooks | set(vars(Algorithm)) if not hook.startswith("_")}
    for method, value in vars(found).items():
        if inspect.isfunction(value) and method not in hooks and not method.startswith("_"):
            close = difflib.get_close_matches(method, hooks - set(vars(found)), n=1, cutoff=0.85)
            if close and not _is_mentioned(method, found):
                yield f"has a method {method} that nothing calls. Rename it to {close[0]}, or remove it"


def _is_mentioned(method: str, found: Any) -> bool:
    """Whether a function or a method, in the modules of a class and its bases, uses that name."""
    modules = {sys.modules.get(base.__module__) for base in found.__mro__} - {None}
    members = [found, *(member for module in modules for member in vars(module).values())]
    members += [item for member in members if isinstance(member, type) for item in vars(member).values()]
    functions: list[Any] = [member.fget if isinstance(member, property) else member for member in members]
    functions = [inspect.unwrap(each) for each in functions if isinstance(each, _FUNCTIONS)]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    for code in codes:  # the list grows by the functions within functions
        codes += filter(inspect.iscode, code.co_consts)
    return any(method in (*code.co_names, *code.co_consts) for code in codes)


def _mistakes(
    algorithm: UserAlgorithm, network: PolicyNetwork, setup: Setup, initial: Snapshot, fresh: Snapshot
) -> Iterator[str]:
    """What would make a run end well with another result than its spec describes."""
    has_learned = dict(_snapshot(weights_of(network), "")) != initial  # or else it may be waiting to begin
    if has_learned and setup.spec.replay.prioritized and not algorithm.has_given_priorities:
        yield (
            "returns no Update.priorities, so replay.prioritized would sample uniformly. Return each transition's "
            "error from update, or set replay.prioritized to null"
        )
    if not has_learned:
        changed = _differences(fresh, _attributes(algorithm))
        for name, value in getattr(algorithm.wrapped, "__dict__", {}).items():
            if isinstance(value, type(network)) and any(key.startswith(f"self.{name}.") for key in changed):
                yield f"trains self.{name}, but not the network that it is given, which is the one saved and evaluated"


def _doubts(algorithm: UserAlgorithm, network: PolicyNetwork, initial: Snapshot, fresh: Snapshot) -> Iterator[str]:
    weights, attributes = weights_of(network), _attributes(algorithm)
    if dict(_snapshot(weights, "")) == initial:
        yield "the updates changed no weight of the network that it was given"
    if not all(np.isfinite(array).all() for array in weights.values()):
        yield "the weights turned NaN or infinite on random transitions"
    for name in getattr(algorithm.wrapped, "optimizers", ()) if isinstance(algorithm.wrapped, BaseAlgorithm) else ():
        prefix = f"self.optimizers[{name!r}]"
        steps = any(key.startswith(prefix) for key in _differences(fresh, attributes))
        if not steps and name not in ("actor", "temperature"):
            yield f"{prefix} never took a step. To train a loss's own parameters, add them to the network"


def _differences(first: Snapshot, second: Snapshot) -> list[str]:
    return [key for key in first | second if key not in _NOTES and first.get(key) != second.get(key)]


def _play(setup: Setup, *, resuming: bool, grouped: bool = False) -> Snapshot:
    """The results of a few rounds, in the training loop's order, and the algorithm's attributes after them."""
    spec, rng = setup.spec, np.random.default_rng(0)
    network, algorithm = _build(setup)
    initial, fresh = dict(_snapshot(weights_of(network), "")), _attributes(algorithm)
    seen: Snapshot = {"unrestored": set(), "reset": []}
    for number in range(1, _ROUNDS + 1):
        step = number * spec.round_steps
        if number == _ROUNDS and setup.capabilities.capture:  # as late as a schedule may switch
            step *= _LEAP
            if isinstance(algorithm.wrapped, BaseAlgorithm):
                algorithm.wrapped.updates += _LEAP
        with _beside_updates(setup):
            prepared = _prepare(algorithm, random_transitions(setup, network, _UPDATES_PER_ROUND, rng), setup)
        if spec.train.overlap:
            algorithm.begin_round(step)
        torch.manual_seed(step)
        priorities = _update(algorithm, prepared.split(spec.train.batch_size, grouped=grouped), step, setup)
        if not spec.train.overlap:
            algorithm.begin_round(step)
        inputs = setup.inputs(network.preprocess, random_observations(setup, spec.env.count, rng))
        with _beside_updates(setup):
            results = {"value": algorithm.value(inputs, step), "act": algorithm.act(inputs, step, rng)}
            algorithm.end_episode(0)
        algorithm.metrics(step)
        for method, result in {**results, "update": priorities}.items():
            seen[f"the result of {method} in round {number}"] = list(_snapshot(result, ""))
        if resuming and number < _ROUNDS:
            before, state = _attributes(algorithm), algorithm.state()
            network, algorithm = _build(setup, weights_of(network))
            algorithm.load_state(state)
            unrestored = _differences(before, _attributes(algorithm))
            seen["unrestored"] |= set(unrestored)
            seen["reset"] += [key for key in unrestored if fresh.get(key, "None") != "None"]
    _check_policy(network, setup, rng)
    weights, doubts = dict(_snapshot(weights_of(network), "")), list(_doubts(algorithm, network, initial, fresh))
    seen["mistakes"] = list(_mistakes(algorithm, network, setup, initial, fresh))
    return seen | {"the weights": weights, "doubts": doubts} | _attributes(algorithm)


def _update(algorithm: UserAlgorithm, batches: list[Transitions], step: int, setup: Setup) -> list[Tensor | None]:
    """Make the updates, and return their priorities. A group's results skip the checks, which are for one batch."""
    if batches[0].updates == 1:
        return [algorithm.update(batch, step).priorities for batch in batches]
    with blaming(setup.spec.agent.kind, "update, with the batches of two updates (grouped_updates),"):
        return [algorithm.wrapped.update(batch, step).priorities for batch in batches]


@contextmanager
def _beside_updates(setup: Setup) -> Iterator[None]:
    """Refuse a draw from torch's generator in code that may overlap with updates, where no seed can be set for it."""
    before = torch.get_rng_state()
    yield
    if setup.capabilities.overlap and not setup.spec.network.module and not before.equal(torch.get_rng_state()):
        raise InputError(
            f"agent.kind: '{setup.spec.agent.kind}' declares overlap, but draws from torch's global generator while "
            "it acts or prepares. Use the rng that act is given, or take overlap out of its capabilities."
        )


def _build(setup: Setup, weights: dict[str, np.ndarray] | None = None) -> tuple[PolicyNetwork, UserAlgorithm]:
    network = build_network(setup.spec, setup.spaces)
    if weights:
        load_weights(network, weights)
    return network, UserAlgorithm(algorithm_class(setup.spec), network, setup, is_trial=True)


def _prepare(algorithm: UserAlgorithm, batch: Transitions, setup: Setup) -> Transitions:
    before = dict(_snapshot(algorithm.state(), ""))
    prepared = algorithm.prepare(batch)
    if dict(_snapshot(algorithm.state(), "")) != before:
        raise InputError(
            f"agent.kind: prepare of '{setup.spec.agent.kind}' changes its state. A resume repeats prepare, so make "
            "such changes in update."
        )
    return prepared


def _check_policy(network: PolicyNetwork, setup: Setup, rng: np.random.Generator) -> None:
    """Try the network without its algorithm, as evaluation and export use it."""
    name, count = setup.spec.agent.kind, 3
    inputs = setup.inputs(network.preprocess, random_observations(setup, count, rng))
    with blaming(name, "copying the network"):
        policy = network.frozen_copy()
    with blaming(name, "the network's act"):
        checked_actions(policy.act(inputs), setup, inputs)
    with blaming(name, "the network's value"):
        checked_values(policy.value(inputs), count)
    if policy.memory_size:
        memory = torch.from_numpy(rng.random((count, policy.memory_size), np.float32))
        with blaming(name, "the network's recurrent_states"):
            _check_states(policy, inputs | policy.preprocess.of_memory(memory))


def _check_states(policy: PolicyNetwork, inputs: Tensors) -> None:
    """Refuse a network whose `act` reaches other recurrent states than those that are kept for its next step."""
    kept, used = policy.recurrent_states(inputs), dict[nn.Module, Tensor]()
    columns = {tower.gru: tower.state_columns for tower in policy.modules() if isinstance(tower, Tower) and tower.gru}
    for gru in columns:
        gru.register_forward_hook(lambda gru, _, state: used.update({gru: state}))
    policy.act(inputs)
    if not all(columns[gru] and torch.allclose(kept[:, columns[gru]], used[gru]) for gru in columns if gru in used):
        raise ValueError(
            "act reaches other states than those. If act changes a tower's inputs, keep all their keys, and override "
            "recurrent_states(inputs) to change them alike. acting_towers() must name each tower that act uses"
        )


def _attributes(algorithm: UserAlgorithm) -> Snapshot:
    return dict(_snapshot(getattr(algorithm.wrapped, "__dict__", {}), "self", attributes=True))


def _snapshot(value: Any, path: str, depth: int = 0, *, attributes: bool = False) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        array = to_array(value) if isinstance(value, Tensor) else np.asarray(value)
        yield path, (array.shape, hash(array.tobytes()))
    elif isinstance(value, bool | int | float | str | bytes | None):
        yield path, repr(value)
    elif isinstance(value, set | frozenset):
        yield path, sorted(map(repr, value))
    elif depth > _MAX_DEPTH or isinstance(value, Spec | Spaces | Setup | ModuleType | Captured):
        return
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _snapshot(item, f"{path}.{key}" if attributes else f"{path}[{key!r}]", depth + 1)
    elif isinstance(value, list | tuple | deque):
        for index, item in enumerate(value):
            yield from _snapshot(item, f"{path}[{index}]", depth + 1)
    elif (state := _state_of(value)) is not None:
        yield from _snapshot(state, path, depth + 1, attributes=True)


def _state_of(value: Any) -> Any:
    """What an object remembers, or None for a function."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, nn.Module):  # with its plain attributes, which its state_dict leaves out
        numbers = {
            f"{prefix}.{name}".lstrip("."): item
            for prefix, module in value.named_modules()
            for name, item in vars(module).items()
            if isinstance(item, int | float | Tensor | np.ndarray) and name != "training"
        }
        return {**numbers, **value.state_dict()}
    if hasattr(value, "state_dict") and not isinstance(value, type):
        return value.state_dict()
    return None if callable(value) and hasattr(value, "__name__") else getattr(value, "__dict__", None)
