"""A policy and its preprocessing as one `torch.export` program, which runs with torch alone."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import Tensor, nn

from dqn_core.algorithms.build import is_built_in
from dqn_core.envs.actor import MEMORY
from dqn_core.envs.spaces import MASK, Part, Space, action_elements, space_to_json
from dqn_core.errors import InputError
from dqn_core.networks.preprocess import Tensors
from dqn_core.policy.export.instructions import instructions
from dqn_core.policy.export.release import Release
from dqn_core.policy.export.shrink import Shrink
from dqn_core.policy.named_inputs import column_names
from dqn_core.policy.policy import Policy
from dqn_core.replay import Field
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
from dqn_core.spec.model import Spec

DESCRIPTION = "dqnflow.json"
"""The name under which an exported graph carries the description of its input and output."""

_EXAMPLE_BATCH = 2  # torch takes a size of 1 for a constant


class _Program(nn.Module):
    """`Policy.predict`, from tensors to a tensor."""

    low: Tensor | None
    high: Tensor | None

    def __init__(self, policy: Policy, seen: Space) -> None:
        super().__init__()
        self.network = copy.deepcopy(policy.network)
        for weight in self.network.parameters():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)  # the archive expects this layout
        self._parts, self._action = policy.spaces.observation_parts, policy.spaces.action
        self._stacked = policy.spec.env.stack > 1
        pixels, action = policy.spec.env.pixels, policy.spaces.action
        self.shrink = Shrink(seen.shape, pixels) if pixels and policy.spec.env.name and seen.shape else None
        self.register_buffer("low", torch.tensor(action.low) if isinstance(action, Box) else None)
        self.register_buffer("high", torch.tensor(action.high) if isinstance(action, Box) else None)

    def forward(self, observations: Any, mask: Tensor | None = None) -> Any:
        return self._act(self.network.preprocess(self._stacks(observations, mask)))

    def _stacks(self, observations: Any, mask: Tensor | None) -> Tensors:
        stacks = {}
        for name, part in self._parts.items():
            values = part.pick(observations) if self._stacked else part.pick(observations).unsqueeze(1)
            values = self.shrink(values) if self.shrink else values
            stacks[name] = values.float() if values.dtype == torch.float64 else values
        if mask is not None:
            flags = mask.float()  # ONNX Runtime compares no int8
            stacks[MASK] = flags.unsqueeze(1)
            legal = [each.amax(1) for each in flags.abs().split(action_elements(self._action)[1], 1)]
            has_legal = torch.stack(legal).bool().all(0)
            torch._assert_async(has_legal.all(), "The mask leaves no legal action.")
            # ONNX drops assertions, but its runtimes refuse an index that is out of range.
            stacks[MASK] = stacks[MASK] * flags.new_ones(1)[(~has_legal).long()].reshape(-1, 1, 1)
        return stacks

    def _act(self, inputs: Tensors) -> Tensor:
        actions = self.network.act(inputs)
        if not isinstance(self._action, Discrete):
            actions = actions.to(getattr(torch, np.dtype(self._action.dtype).name))
        return actions if self.low is None else actions.clamp(self.low, self.high)


class _RecurrentProgram(_Program):
    """`Policy.predict` of a recurrent policy, which gives the actions and the next recurrent state."""

    def forward(self, observations: Any, state: Tensor, mask: Tensor | None = None) -> Any:  # type: ignore[override]
        inputs = self.network.preprocess(self._stacks(observations, mask) | {MEMORY: state})
        actions = self._act(inputs)
        columns = actions.reshape(state.shape[0], -1).float()
        return actions, torch.cat([torch.ones_like(state[:, :1]), columns, self.network.recurrent_states(inputs)], 1)


def write_pt2(policy: Policy, path: Path, release: Release) -> Json:
    """Write the program, and return the description that it carries, which begins with the release's notes."""
    program, description = trace(policy)
    description = release.notes | description
    with atomic_file(path) as file:
        torch.export.save(program, file, extra_files={DESCRIPTION: json.dumps(description)})
    return description


def trace(policy: Policy) -> tuple[torch.export.ExportedProgram, Json]:
    """Trace a policy into a program for any batch size, and return that with its description."""
    seen, stack = policy.spaces.observation, policy.spec.env.stack
    if policy.spec.env.pixels and policy.spec.env.name:
        with closing(policy.make_env()) as env:
            seen = env.observation_space
    stacks = (stack,) if stack > 1 else ()

    further = further_inputs(policy)

    def arguments(leaf: Callable[[Field], Any]) -> tuple[Any, ...]:
        observation = _nest(seen, lambda field: leaf(Field((*stacks, *field.shape), field.dtype)))
        return (observation, *map(leaf, further.values()))

    example = arguments(lambda field: torch.from_numpy(np.zeros((_EXAMPLE_BATCH, *field.shape), field.dtype)))
    batch = torch.export.Dim("batch")
    with blaming_own_code(policy.spec, "torch.export cannot trace '{}' for any batch size"):
        module = (_RecurrentProgram if MEMORY in further else _Program)(policy, seen).eval()
        program = torch.export.export(module, example, dynamic_shapes=arguments(lambda _: {0: batch}))
    form, *forms = arguments(lambda field: f"{field.dtype}[{', '.join(map(str, ('batch', *field.shape)))}]")
    return program, describe(policy, seen, form, dict(zip(further, forms, strict=True)))


def further_inputs(policy: Policy) -> dict[str, Field]:
    """The inputs of a graph that follow the observation, in order."""
    size = policy.network.memory_size
    state = {MEMORY: Field((size,), "float32")} if size else {}
    return state | ({"mask": policy.spaces.fields[MASK]} if policy.spaces.masked else {})


def describe(policy: Policy, seen: Space, observation: Any, further: Mapping[str, str]) -> Json:
    """What an export takes and gives. `observation` and `further` are the forms of its arguments."""
    spec, spaces = policy.spec, policy.spaces
    found = {
        "input": observation,
        **further,
        "stack": spec.env.stack,
        "observation_space": space_to_json(seen),
        "action_space": space_to_json(spaces.action),
        "instructions": instructions(spec),
    }
    if spaces.logged:
        found["logged_actions"] = np.reshape(spaces.logged, (-1, *spaces.action_field.shape)).tolist()
    if not (plant := spec.env.plant):
        return found | ({"input_names": names} if (names := column_names(spec, spaces)) else {})
    if not spec.env.wrappers:
        found |= {"input_names": column_names(spec, spaces), "action_names": list(plant.inputs)}
    units = {name: unit for name in plant.signal_names if (unit := plant.unit_of(name))}
    return found | {"sample_time": plant.sample_time, "units": units}


def has_own_code(spec: Spec) -> bool:
    return bool(spec.network.module) or not is_built_in(spec)


@contextmanager
def blaming_own_code(spec: Spec, message: str) -> Iterator[None]:
    """Refuse a user's network by name, which fills the `{}` of `message`. A failure on a built-in one is a bug."""
    try:
        yield
    except Exception as error:
        if not has_own_code(spec):
            raise
        key, name = ("network.module", spec.network.module) if spec.network.module else ("agent.kind", spec.agent.kind)
        root: BaseException = error
        while root.__cause__:  # the converter wraps the error that names the operator
            root = root.__cause__
        cause = f"{type(root).__name__}: {str(root).strip().partition(chr(10))[0]}"
        raise InputError(f"{key}: {message.format(name)}. {cause}") from error


def _nest(space: Space, leaf: Callable[[Field], Any]) -> Any:
    """Dicts and tuples shaped like `space`, holding `leaf` of each array's field."""
    if isinstance(space, Dict):
        return {key: _nest(inner, leaf) for key, inner in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(_nest(inner, leaf) for inner in space.spaces)
    return leaf(Part((), space).field)
