"""A trained agent, with the preprocessing that it was trained with."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Discrete

from dqn_core.algorithms.build import build_network, capabilities_of
from dqn_core.algorithms.user import blaming
from dqn_core.capture.capture import Captured
from dqn_core.envs.actions import within_bounds
from dqn_core.envs.actor import MEMORY, Actor, memory_after
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.masks import as_mask, has_legal_action, require_legal
from dqn_core.envs.pixels import is_channels_first, shrink
from dqn_core.envs.spaces import MASK, MASK_KEY, Env, Observation, Part, Spaces, as_array
from dqn_core.errors import InputError
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tensors import load_weights, move_network, observation_to_device, to_array
from dqn_core.policy.controller import Controller
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.policy.named_inputs import Leading, NamedInputs
from dqn_core.policy.network_law import bare_plant, network_controller
from dqn_core.spec.env import Pixels
from dqn_core.spec.model import Spec


class Policy:
    """Acts greedily, in fp32 and without noise, on observations as the simulator gives them."""

    def __init__(
        self,
        spec: Spec,
        spaces: Spaces,
        weights: Mapping[str, np.ndarray],
        device: str = "cpu",
        env_factory: EnvFactory | None = None,
    ) -> None:
        """`env_factory` is for a process that cannot look the simulator's id up."""
        self.spec, self._given_factory = spec, env_factory
        self.spaces = spaces
        self._device = torch.device(device)
        self.network = build_network(spec, spaces).requires_grad_(False).eval()
        load_weights(self.network, weights)
        move_network(self.network, self._device)
        self._actor = self.new_actor(1)
        self._named = NamedInputs(spec, spaces)
        self._first = True

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str = "cpu") -> Self:
        """Load a policy's `.safetensors` file, from a run's folder or from MLflow."""
        file = read_policy_file(Path(path))
        return cls(Spec.model_validate(file.spec), Spaces.from_json(file.spaces), file.weights, device)

    @classmethod
    def with_spec(cls, file: PolicyFile, spec: Spec) -> Self:
        """The file's weights under a changed spec, such as one with a variant of the simulator."""
        spaces = Spaces.from_json(file.spaces)
        if spec.env.name and not spaces.suit(found := EnvFactory(spec.env).spaces()):
            raise InputError(
                f"'{spec.env.name}' has the spaces {found.observation} and {found.action}, but the policy "
                f"was trained on {spaces.observation} and {spaces.action}."
            )
        trained = Spec.model_validate(file.spec)
        if (spec.network, spec.agent, spec.env.stack) != (trained.network, trained.agent, trained.env.stack):
            raise InputError("The network, the agent and env.stack of a trained policy cannot be changed.")
        if spec.controller != trained.controller:
            raise InputError("The controller of a trained policy cannot be changed. Try other gains as a baseline.")
        if spec.env.plant:
            spec.env.plant.require_interface_of(trained.env.plant)
        return cls(spec, spaces, file.weights)

    @cached_property
    def env_factory(self) -> EnvFactory:
        """The maker of the policy's simulators."""
        return self._given_factory or EnvFactory(self.spec.env)

    def make_env(self, *, render: bool = False) -> Env:
        """A new simulator like the ones that it was trained on. For Atari, it skips frames as they did."""
        return self.env_factory(render=render, raw=True)

    def controller(self) -> Controller:
        """A new controller that takes a plant's readings and references, and holds all the state between steps."""
        return network_controller(self, bare_plant(self.spec.env))

    def reset(self) -> None:
        """Forget the earlier frames, and a recurrent network's memory. Call it when an episode starts."""
        self._first = True

    def act(self, observation: Any, mask: Any = None) -> Any:
        """The action for an episode's next observation. The policy keeps the frame stack and its memory itself.

        Inputs that have names may come by name, in a mapping, a Series or a DataFrame of one row. A policy
        that was trained with `env.action_mask` needs the `mask`, unless that is a part of the observation.
        """
        action = self.act_with(self._actor, observation, mask, first=self._first)
        self._first = False
        return action

    def new_actor(self, count: int) -> Actor:
        """A holder of this policy's state between steps, for `count` episodes."""
        return Actor(self.spaces, count, self.spec.env.stack, self.network.memory_size)

    def act_with(self, actor: Actor, observation: Any, mask: Any, *, first: bool) -> Any:
        """As `act`, with the state in `actor`. An observation that is refused leaves that as it was."""
        given, beside = self._named.split(observation, ())
        parts = {name: self._frames(name, values, ()) for name, values in given.items()}
        actor.observe(0, parts | self._masks(mask, beside.get(MASK_KEY), ()), first=first)
        (action,) = self.act_for(actor)
        return int(action) if isinstance(self.spaces.action, Discrete) else action

    def act_for(self, actor: Actor) -> np.ndarray:
        """The actions for what `actor` has observed, which it then remembers."""
        actions = self.greedy(stacks := actor.stacks())
        if self.network.memory_size:
            actor.remember(actions, self.recurrent_states(stacks))
        return actions

    def predict(
        self,
        observations: Any,
        mask: Any = None,
        recurrent_state: Any = None,
        *,
        state: Actor | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> Any:
        """Actions for a batch, shaped (batch, ...), or (batch, stack, ...) if `env.stack` is above 1.

        For Dict and Tuple spaces, pass a dict or tuple of such arrays. Inputs that have names may come by name, as
        the columns of a DataFrame or a mapping. `mask` is shaped (batch, flags).

        A recurrent policy returns a dict of the `action` and the `recurrent_state`, which is to be passed with each
        row's next observation. Without one, or with a row of zeros, an observation is the first of its episode.

        Called as Stable-Baselines3 calls a model, with `episode_start`, it takes one observation of each environment,
        and returns the actions and the `state` for the next call.
        """
        mask = action_masks if mask is None else mask
        if not deterministic:
            raise InputError("A trained policy acts greedily, so deterministic must be true.")
        if episode_start is not None:
            return self._predict_in_episodes(observations, mask, state, np.atleast_1d(episode_start))
        stack = self.spec.env.stack
        leading: Leading = ("batch", stack) if stack > 1 else ("batch",)
        given, beside = self._named.split(observations, leading)
        batch = {}
        for name, part in self.spaces.observation_parts.items():
            values = self._frames(name, given[name], leading)
            batch[name] = values.reshape(len(values), stack, *part.field.shape)
        if len(sizes := {len(values) for values in batch.values()}) > 1:
            raise InputError(f"The parts of the observations have different numbers of rows: {sorted(sizes)}.")
        memory = self._memory(recurrent_state, beside.get(MEMORY), *sizes)
        if sizes == {0}:
            actions = np.zeros((0, *self.spaces.action_field.shape), self.spaces.action_field.dtype)
            return {"action": actions, **memory} if memory else actions
        masks = self._masks(mask, beside.get(MASK_KEY), tuple(sizes))
        actions = self.greedy(stacks := batch | memory | {name: flags[:, None] for name, flags in masks.items()})
        return {"action": actions, MEMORY: memory_after(actions, self.recurrent_states(stacks))} if memory else actions

    def _predict_in_episodes(
        self, observations: Any, mask: Any, state: Actor | None, starts: np.ndarray
    ) -> tuple[np.ndarray, Actor]:
        given, beside = self._named.split(observations, ("batch",))
        parts = {name: self._frames(name, values, ("batch",)) for name, values in given.items()}
        parts |= self._masks(mask, beside.get(MASK_KEY), starts.shape)
        if {len(values) for values in parts.values()} != {len(starts)}:
            raise InputError("episode_start needs one flag for each row of the observations.")
        actor = state or self.new_actor(len(starts))
        for index, start in enumerate(starts):
            actor.observe(index, {name: rows[index] for name, rows in parts.items()}, first=bool(start or not state))
        return self.act_for(actor), actor

    def greedy(self, stacks: Observation) -> np.ndarray:
        """Actions for stacks in the form that replay stores."""
        actions = within_bounds(self.spaces.action, to_array(self.network.act(self._inputs(stacks))))
        if self.spaces.masked and not self.network.is_plain:
            with blaming(self.spec.agent.kind, "the network's act"):
                require_legal(actions, stacks[MASK][:, -1], self.spaces.action)
        return actions

    def captured_greedy(self) -> Callable[[Observation], np.ndarray]:
        """Return a bit-identical `greedy` that is faster for many calls with a few batch sizes."""
        if not (self.network.is_plain and capabilities_of(self.spec).capture):
            return self.greedy
        act: Captured[Tensors, torch.Tensor] = Captured(
            lambda stacks: self.network.act(self.network.preprocess(stacks))
        )
        space, device = self.spaces.action, self._device

        def greedy(stacks: Observation) -> np.ndarray:
            with torch.inference_mode():
                return within_bounds(space, to_array(act(observation_to_device(stacks, device))))

        return greedy

    def values(self, stacks: Observation) -> np.ndarray:
        """The expected returns, or max Q, of stacks in the form that replay stores."""
        return to_array(self.network.value(self._inputs(stacks)) * self.network.preprocess.reward_unit)

    def recurrent_states(self, stacks: Observation) -> np.ndarray:
        """The states of a recurrent network after the `Actor`'s stacks."""
        return to_array(self.network.recurrent_states(self._inputs(stacks)))

    def _inputs(self, stacks: Observation) -> Tensors:
        inputs: Tensors = self.network.preprocess(observation_to_device(stacks, self._device))
        return inputs

    def _memory(self, given: Any, own: Any, rows: int) -> Observation:
        """The recurrent state that was `given` as an argument, or else the input's `own` column, or else zeros."""
        shape = (rows, self.network.memory_size)
        if not self.network.memory_size:
            if given is not None:
                raise InputError(f"This policy takes no {MEMORY}, since it was trained without network.recurrent.")
            return {}
        if given is None and (given := own) is None:
            return {MEMORY: np.zeros(shape, np.float32)}
        with suppress(TypeError, ValueError):
            if (memory := as_array(given).astype(np.float32)).shape == shape and np.isfinite(memory).all():
                return {MEMORY: memory}
        raise InputError(f"The {MEMORY} must be finite numbers shaped {shape}, as the last call returned them.")

    def _masks(self, given: Any, own: Any, batch: tuple[int, ...]) -> Observation:
        """The mask that was `given` as an argument, or else the observation's `own`."""
        if not self.spaces.masked:
            if given is not None:
                raise InputError("This policy takes no mask, since it was trained without env.action_mask.")
            return {}
        if given is None and (given := own) is None:
            raise InputError(
                f"This policy was trained with env.action_mask, so pass mask=, such as info['{MASK_KEY}'], "
                f"or a dict of the observation and {MASK_KEY}."
            )
        try:
            flags = as_mask(given, self.spaces.action, batch)
        except ValueError as error:
            raise InputError(f"The mask {error}.") from None
        if not has_legal_action(flags, self.spaces.action).all():
            raise InputError("The mask leaves no legal action.")
        return {MASK: flags}

    def _frames(self, name: str, values: np.ndarray, leading: Leading) -> np.ndarray:
        """One part as replay would store it. Frames that are already shrunk pass through."""
        part = self.spaces.observation_parts[name]
        outer, frame = values.shape[: len(leading)], values.shape[len(leading) :]
        pixels = self.spec.env.pixels
        if pixels and frame != part.field.shape and _is_image(frame):
            _check(name, part, values)
            values = _shrink_all(values.astype(np.uint8, copy=False), frame, pixels)
        if values.shape != (*outer[:1], *leading[1:], *part.field.shape) or len(outer) < len(leading):
            expected = ", ".join(map(str, (*leading, *part.field.shape)))
            raise InputError(f"The {name} has shape {(*outer, *frame)}, but the policy takes ({expected}).")
        _check(name, part, values)
        return values.astype(part.field.dtype, order="C")


def _check(name: str, part: Part, values: np.ndarray) -> None:
    if problem := part.problem(values):
        raise InputError(f"The {name} {problem}.")


def _is_image(shape: tuple[int, ...]) -> bool:
    sides = shape[1:] + shape[:1] if is_channels_first(shape) else shape
    return len(sides) > 1 and min(sides[:2]) > 3 and sides[2:] in ((), (1,), (3,))


def _shrink_all(frames: np.ndarray, shape: tuple[int, ...], options: Pixels) -> np.ndarray:
    """Shrink each frame of that shape, whatever axes come before it."""
    sides = shape[1:] if is_channels_first(shape) else shape[:2]
    if options.crop and (np.add(options.crop.offset, options.crop.size) > sides).any():
        raise InputError(f"A frame of {sides[0]}×{sides[1]} is too small for env.pixels.crop.")
    shrunk = [shrink(frame, options) for frame in frames.reshape(-1, *shape)]
    size = (shrunk[0] if shrunk else shrink(np.zeros(shape, np.uint8), options)).shape
    return np.array(shrunk, np.uint8).reshape(*frames.shape[: -len(shape)], *size)
