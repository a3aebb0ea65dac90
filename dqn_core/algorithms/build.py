"""From a spec's `agent.kind` to its network and its algorithm."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import nn

from dqn_core.algorithms.hindsight import HindsightReplay
from dqn_core.algorithms.prefetcher import Prefetcher
from dqn_core.algorithms.protocol import Algorithm, AlgorithmClass, Capabilities, Experience, Setup
from dqn_core.algorithms.sequences import Sequences
from dqn_core.algorithms.user import UserAlgorithm, blaming, require_methods
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.layers import Conv, Dense
from dqn_core.networks.tensors import move_network
from dqn_core.own_code.references import resolve
from dqn_core.seeds import derive_seed
from dqn_core.spec.kinds import KINDS, kind_of, names_of, readers_of
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.messages import explain_section

_OVERLAPPED = {"act", "value", "end_episode", "recurrent_states", "prepare", "update", "build_network"}


def algorithm_class(spec: Spec) -> AlgorithmClass:
    name = spec.agent.kind
    found: AlgorithmClass = resolve(KINDS[name].reference if name in KINDS else name, "agent.kind")
    require_methods(found, name)
    return found


def experience_class(spec: Spec) -> type[Experience]:
    replayed = Sequences if spec.network.recurrent else HindsightReplay if spec.replay.hindsight else Prefetcher
    return getattr(algorithm_class(spec), "experience_class", replayed)


def learns_from_rollouts(spec: Spec) -> bool:
    return getattr(experience_class(spec), "is_on_policy", False)


def capabilities_of(spec: Spec) -> Capabilities:
    """What the algorithm's class declares, less what a subclass's code or a `network.module` might break."""
    found: Any = algorithm_class(spec)
    declared = Capabilities()
    for base in reversed(found.__mro__):
        own = vars(base).get("capabilities")
        inherited = Capabilities(overlap=declared.overlap and _OVERLAPPED.isdisjoint(vars(base)))
        declared = own if isinstance(own, Capabilities) else inherited
    if spec.network.module:
        declared = replace(declared, capture=False, raw_pixels=False, reused_inputs=False, grouped_updates=False)
    if spec.network.noisy:  # its layers get new noise between two updates
        declared = replace(declared, grouped_updates=False)
    return replace(declared, capture=True) if getattr(found, "capture", False) else declared


def make_setup(spec: Spec, spaces: Spaces) -> Setup:
    """The algorithm's setup on the CPU."""
    return Setup(spec, spaces, _checked_options(spec), capabilities=capabilities_of(spec))


def _checked_options(spec: Spec) -> Any:
    model = getattr(algorithm_class(spec), "Options", None)
    if model is None:
        return spec.to_json()["agent"]["options"]
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise InputError(f"agent.kind: the Options of '{spec.agent.kind}' must subclass dqn_core.algorithms.Options.")
    try:
        return model.model_validate(spec.agent.options)
    except ValidationError as error:
        raise InputError(explain_section(error, model, "agent.options")) from None


def with_all_options(spec: Spec) -> Spec:
    """Spell out the defaults of the class's `Options`, so that a later change to them changes no stored run."""
    options = _checked_options(spec)
    filled = options.model_dump(mode="json", by_alias=True) if isinstance(options, BaseModel) else options
    return spec.model_copy(update={"agent": spec.agent.model_copy(update={"options": filled})})


def build_network(spec: Spec, spaces: Spaces) -> PolicyNetwork:
    """A new network on the CPU. Its weights depend on `spec.seed` alone."""
    name, setup = spec.agent.kind, make_setup(spec, spaces)
    actions, preset = ("discrete", "cartpole") if spaces.discrete else ("box", "pendulum-sac")
    if (kind := kind_of(name)) and actions not in kind.actions:
        fitting = names_of(lambda kind: actions in kind.actions)
        raise InputError(
            f"agent.kind '{name}' cannot take the actions {spaces.action}. Use {fitting}, as in the preset {preset}."
        )
    if spec.network.recurrent and not getattr(experience_class(spec), "has_sequences", False):
        raise InputError(
            f"network.recurrent learns from sequences, but the experience_class of '{name}' has none. "
            "Set network.recurrent to null, or let that class be dqn_core.algorithms.Sequences."
        )
    if spec.controller and not (kind and "controller" in kind.keys):
        raise InputError(f"controller is for {readers_of('controller')} and their subclasses, not '{name}'.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(spec.seed, "weights"))
        with blaming(name, "build_network", InputError):
            network = algorithm_class(spec).build_network(setup)
            if not isinstance(network, PolicyNetwork):
                raise TypeError(f"it must return a PolicyNetwork, but returned a {type(network).__name__}")
        if spec.network.init == "normal":
            for layer in network.modules():
                if isinstance(layer, Conv | Dense) and layer.bias is not None:
                    nn.init.normal_(layer.weight, std=0.01)
                    nn.init.constant_(layer.bias, 0.1)
    if spec.network.recurrent and not network.lay_out_memory():
        raise InputError(f"network.recurrent puts a GRU in each Tower, but the network of '{name}' acts with none.")
    return network


def is_built_in(spec: Spec) -> bool:
    """Whether the project's own tests cover the algorithm, so that it needs no trial and no checks at run time."""
    return spec.agent.kind in KINDS


def build_algorithm(network: PolicyNetwork, setup: Setup) -> Algorithm:
    """Move `network` to the device, and build the algorithm that trains it."""
    found = algorithm_class(setup.spec)
    move_network(network, setup.device)
    return found(network, setup) if is_built_in(setup.spec) else UserAlgorithm(found, network, setup)
