"""A policy without convolutions as plain arrays, reduced to what its greedy action needs.

`policy.c.jinja` and `policy.m.jinja` both read these arrays, so a change here needs one in each.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from dqn_core.algorithms.sac import GaussianActorCritic
from dqn_core.envs.actions import combinations
from dqn_core.envs.masks import flags_of
from dqn_core.envs.spaces import Part, Space, Spaces, action_elements
from dqn_core.errors import DivergedError, InputError
from dqn_core.networks.actor_critic import ActorCritic
from dqn_core.networks.distributions import Categoricals, ClippedGaussian, SquashedGaussian
from dqn_core.networks.encoders import Encoder
from dqn_core.networks.feedback import FeedbackNetwork
from dqn_core.networks.layers import Dense, LayerNorm, NoisyDense
from dqn_core.networks.memory import GRU
from dqn_core.networks.pid import PidLayer
from dqn_core.networks.preprocess import OneHot, Preprocess
from dqn_core.networks.q_network import QNetwork
from dqn_core.networks.stochastic_actor_critic import StochasticActorCritic
from dqn_core.networks.tensors import to_array, weights_of
from dqn_core.networks.tower import ImplicitQuantileTower, Tower
from dqn_core.policy.policy import Policy
from dqn_core.spec.model import Spec

_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.Tanh: "tanh", nn.ELU: "elu", nn.SiLU: "silu"}
_EXACT_INTEGERS = 1 << 24  # in a float


class Input(NamedTuple):
    """One part of the observation. Its arrays describe one frame of the stack."""

    name: str
    part: Part
    kind: str
    """The preprocessing: `one_hot` with the arrays `first` and `count`, `scale` with `centre` and `radius`, or `copy`.
    """
    arrays: dict[str, np.ndarray]
    limit: float | None = None


class Layer(NamedTuple):
    kind: str
    """The layer's kind: `dense`, `layer_norm`, or the name of an activation."""
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    epsilon: float = 0.0


@dataclass
class DensePolicy:
    inputs: list[Input]
    layers: list[Layer]
    head: dict[str, np.ndarray]
    """The output layer's `weight` and `bias`. For a Box there are also `centre`, `radius`, `low` and `high`. Otherwise
    there are `choices`, the actions, with `flags` for a mask, `atoms` for C51 and `embedding` for IQN.
    PPO's discrete head has instead each element's `first` value and `count`, and an output for each of these values."""
    quantile_layers: list[Layer] = field(default_factory=list)
    """The layers that IQN runs for each row of `embedding`, on its product with the output of `layers`."""
    gru: dict[str, np.ndarray] = field(default_factory=dict)
    """A recurrent network's `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`, as torch's GRU has them, and the buffers
    of `PreviousAction`. The GRU reads the inputs and the action's code, and `layers` read the inputs and its state."""
    feedback: dict[str, np.ndarray] = field(default_factory=dict)
    """Of a `FeedbackNetwork`: `mixing`, the matrix that turns the inputs into what all else reads in their place, and
    `linear`, the weights by which those add to the head's output. Without a PID, the head has no `radius` or tanh."""
    pid: dict[str, np.ndarray] = field(default_factory=dict)
    """With `controller`: the `weight` and `bias` that turn the observation's last numbers into unit actions, to which
    `reach` times the head's tanh is added. A PID alone has no `reach`, no layers, and a head without weights."""


def check_dense(spec: Spec, spaces: Spaces) -> None:
    """Refuse a spec or spaces that the exports as source code cannot express."""
    if spec.network.module:
        raise _refusal("network.module", f"your own module '{spec.network.module}'")
    if images := Preprocess(spaces, spec.network, spec.env.stack).images:
        raise _refusal("network.conv", f"the convolutions on '{images[0]}'")
    if spec.env.pixels and spec.env.name:
        raise _refusal("env.pixels", "cropping and resizing frames")
    for name, part in {**spaces.observation_parts, "action": Part((), spaces.action)}.items():
        if part.categories:
            first, count = (array.astype(np.float64) for array in part.categories)
            if np.abs([first, first + count - 1]).max() > _EXACT_INTEGERS:
                raise _refusal(name, f"{part.space}, whose values a float cannot tell apart")


def _refusal(key: str, what: str) -> InputError:
    return InputError(
        f"{key}: the formats c, fmu and m are for the built-in dense networks, and lack {what}. Use onnx or pt2."
    )


def dense_policy(policy: Policy) -> DensePolicy:
    check_dense(policy.spec, policy.spaces)
    if not all(np.isfinite(array).all() for array in weights_of(policy.network).values()):
        raise DivergedError("The policy's weights hold NaN or infinity.")
    dense = replace(_without_gru(policy), gru=_gru(policy))
    if (layer := policy.network.pid) is None:
        return dense
    _require(layer, PidLayer)
    pid = {"weight": to_array(layer.matrix().T), "bias": to_array(layer.bias)}
    if layer.reach:
        return replace(dense, pid=pid | {"reach": np.array([layer.reach])})
    head = {name: dense.head[name] for name in ("centre", "radius", "low", "high")}
    return DensePolicy([Input(each.name, each.part, "copy", {}) for each in dense.inputs], [], head, pid=pid)


def _gru(policy: Policy) -> dict[str, np.ndarray]:
    if not (code := policy.network.preprocess.previous_action):
        return {}
    (tower,) = policy.network.acting_towers()
    assert tower.gru
    _require(tower.gru, GRU)
    return {name: to_array(tensor) for name, tensor in (*tower.gru.named_parameters(), *code.named_buffers())}


def _without_gru(policy: Policy) -> DensePolicy:
    network = policy.network
    _require(network, QNetwork, ActorCritic, GaussianActorCritic, StochasticActorCritic, FeedbackNetwork)
    if isinstance(network, FeedbackNetwork):
        return _feedback_policy(network, policy.spaces)
    if isinstance(network, StochasticActorCritic):
        return DensePolicy(_inputs(policy), _layers(network.actor), _stochastic_head(network, policy.spaces.action))
    if isinstance(network, ActorCritic):
        head = _box_head(network.actor.head, network, policy.spaces.action)
        return DensePolicy(_inputs(policy), _layers(network.actor), head)
    assert isinstance(network, QNetwork)
    if not isinstance(network.q, ImplicitQuantileTower):
        return DensePolicy(_inputs(policy), _layers(network.q), _q_head(network, network.q.head, policy))
    _require(network.q, ImplicitQuantileTower)
    assert network.levels is not None
    layers, head = _layers(network.q.tower), _q_head(network, network.q.tower.head, policy)
    head["embedding"] = to_array(network.q.embedding(torch.cos(network.levels.T * network.q.frequencies)).relu())
    second = next((index for index, layer in enumerate(layers) if index and layer.kind == "dense"), len(layers))
    return DensePolicy(_inputs(policy), layers[:second], head, layers[second:])


def _feedback_policy(network: FeedbackNetwork, spaces: Spaces) -> DensePolicy:
    assert isinstance(spaces.action, Box)
    ((name, part),) = spaces.observation_parts.items()
    inputs = Input(name, part, "scale", {"centre": to_array(network.centre), "radius": to_array(network.divisor)})
    gain, last, low, high = network.gain, network.tower.head, spaces.action.low, spaces.action.high
    head = {
        "weight": to_array(gain[:, None] * last.weight),
        "bias": to_array(gain * last.bias),
        "low": low,
        "high": high,
    }
    if network.pid is None:
        head["centre"] = to_array(network.rest)
    else:
        head |= {"centre": (high + low) / 2, "radius": (high - low) / 2}
    feedback = {"mixing": to_array(network.mixing.T), "linear": to_array(gain[:, None] * network.linear.weight)}
    return DensePolicy([inputs], _layers(network.tower), head, feedback=feedback)


def _require(module: nn.Module, *classes: type) -> None:
    """Refuse a module of any other class. A user's algorithm may build any, and a subclass may act in another way."""
    if type(module) not in classes:
        raise _refusal("agent.kind", f"the {type(module).__name__} that your algorithm builds")


def _inputs(policy: Policy) -> list[Input]:
    def describe(name: str, part: Part) -> Input:
        module = policy.network.preprocess.parts[name]
        if isinstance(module, OneHot):
            assert part.categories
            return Input(name, part, "one_hot", dict(zip(("first", "count"), part.categories, strict=True)))
        if scaling := module.scaling():
            centre, radius = map(to_array, scaling)
        elif module.pixels:
            offset, factor = module.pixels
            centre, radius = np.full(part.field.shape, offset), np.full(part.field.shape, 1 / factor)
        else:
            return Input(name, part, "copy", {})
        return Input(name, part, "scale", {"centre": centre, "radius": radius}, module.limit)

    _require(policy.network.preprocess, Preprocess)
    return [describe(name, part) for name, part in policy.spaces.observation_parts.items()]


def _layers(tower: Tower) -> list[Layer]:
    """A tower's hidden layers, without its head."""

    def layer(module: nn.Module) -> Layer:
        _require(module, Dense, NoisyDense, LayerNorm, *_ACTIVATIONS)
        if isinstance(module, Dense):  # a noisy layer acts without its noise
            return Layer("dense", to_array(module.weight), to_array(module.bias))
        if isinstance(module, LayerNorm):
            return Layer("layer_norm", to_array(module.weight), to_array(module.bias), module.eps)
        return Layer(_ACTIVATIONS[type(module)])

    _require(tower, Tower)
    _require(tower.encoder, Encoder)
    _require(tower.head, Dense, NoisyDense)
    return [layer(module) for module in tower.hidden]


def _stochastic_head(network: StochasticActorCritic, space: Space) -> dict[str, np.ndarray]:
    head, distribution = network.actor.head, network.distribution
    _require(distribution, Categoricals, SquashedGaussian, ClippedGaussian)
    if isinstance(distribution, SquashedGaussian):
        return _box_head(head, distribution, space)
    first, count = map(np.array, action_elements(space))
    return {"weight": to_array(head.weight), "bias": to_array(head.bias), "first": first, "count": count}


def _box_head(head: Dense, scaling: ActorCritic | SquashedGaussian, space: Space) -> dict[str, np.ndarray]:
    assert isinstance(space, Box)
    size = scaling.centre.numel()
    # The bounds are rounded inwards, so that the action lies within those of a float64 space too.
    low, high = space.low.astype(np.float32), space.high.astype(np.float32)
    return {
        "weight": to_array(head.weight[:size]),  # SAC's further rows give the spread
        "bias": to_array(head.bias[:size]),
        "centre": to_array(scaling.centre),
        "radius": to_array(scaling.radius),
        "low": np.where(low < space.low, np.nextafter(low, high), low),
        "high": np.where(high > space.high, np.nextafter(high, low), high),
    }


def _q_head(network: QNetwork, head: Dense, policy: Policy) -> dict[str, np.ndarray]:
    """A Q-network's head. The dueling sum and the mean of quantiles are linear, so they are folded into its weights."""
    dueling, space = policy.spec.network.dueling, policy.spaces.action
    rows = np.column_stack([to_array(head.weight), to_array(head.bias)]).astype(np.float64)
    rows = rows.reshape(network.actions + dueling, -1, rows.shape[1])  # (outputs, atoms, inputs + 1)
    if dueling:
        rows = rows[1:] + rows[0] - rows[1:].mean(0)
    if network.atoms is None:
        rows = rows.mean(1, keepdims=True)
    choices = combinations(space) if network.choices is None else to_array(network.choices)
    if network.unlogged is not None:  # those come last, for a mask that leaves no other, or not at all
        order = np.argsort(to_array(network.unlogged), stable=True)
        order = order if policy.spaces.masked else order[: int((~network.unlogged).sum())]
        rows, choices = rows[order], choices[order]
    found = {"weight": rows[..., :-1], "bias": rows[..., -1], "choices": choices}
    if policy.spaces.masked:
        found["flags"] = flags_of(found["choices"], space)
    if network.atoms is not None:
        found["atoms"] = to_array(network.atoms)
    return found
