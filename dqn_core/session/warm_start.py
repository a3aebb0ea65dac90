"""Starting a run from the weights of another."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from dqn_core.envs.spaces import Spaces, one_line
from dqn_core.errors import CorruptError, InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Preprocess
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.policy.policy import Policy
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.model import Spec
from dqn_core.spec.network import NetworkSpec
from dqn_core.spec.reading.merging import flatten
from dqn_core.text.foreign import why_not_a_policy

_KEYS_THAT_CHANGE_OUTPUTS = ("network.activation", "network.channels")
_HEAD_KEYS = ("agent.loss", "agent.atoms", "agent.v_min", "agent.v_max")
_SIZE_KEYS = ("agent.critics", "agent.return_scale")
_INHERITED = tuple(
    f"{key}." for key in ("network", "env.stack", "env.pixels", "agent.kind", "agent.iqn", *_SIZE_KEYS, *_HEAD_KEYS)
)


def initial_weights(
    reference: str, runs: Path, network: PolicyNetwork, spec: Spec | None = None, spaces: Spaces | None = None
) -> dict[str, np.ndarray]:
    """Load the weights that `init.weights` names, and check that their shapes fit `network`.

    With `spec` and `spaces`, also check that they will act as they did, which their shapes do not show.
    """
    file = _read(reference, runs)
    theirs = {key: array.shape for key, array in file.weights.items()}
    ours = {key: tuple(tensor.shape) for key, tensor in network.state_dict().items()}
    for key in theirs | ours:
        if theirs.get(key) != ours.get(key):
            raise InputError(
                f"init.weights: '{reference}' has another network. Its {key} is {theirs.get(key, 'absent')}, "
                f"and this spec's is {ours.get(key, 'absent')}.{_trained_with(file, spec) if spec else ''}"
            )
    if spec and spaces:
        _require_same_meaning(reference, file, network, spec, spaces)
    return file.weights


def settings_of_weights(reference: str, runs: Path) -> dict[str, Any]:
    """The settings that the weights of `init.weights` rest on, by dotted key. They are the new run's defaults."""
    trained = Spec.model_validate(_read(reference, runs).spec).to_json()
    return {key: value for key, value in flatten(trained).items() if f"{key}.".startswith(_INHERITED)}


def _read(reference: str, runs: Path) -> PolicyFile:
    try:
        return read_policy_file(_policy_path(reference, runs))
    except (CorruptError, InputError) as error:
        raise InputError(f"init.weights: {error}") from None


def _policy_path(reference: str, runs: Path) -> Path:
    if reference.lower().endswith(".safetensors"):
        return Path(reference)
    name, _, which = reference.partition(":")
    workspace = Workspace(runs.parent)
    if name not in workspace.names() and (cause := why_not_a_policy(reference)):
        raise InputError(cause)
    return workspace.run(name).policy_path(which or "best")


def _trained_values(file: PolicyFile, spec: Spec, prefixes: tuple[str, ...]) -> dict[str, object]:
    """The values that the weights were trained with, for the keys under `prefixes` to which `spec` gives others."""
    then, now = flatten(Spec.model_validate(file.spec).to_json()), flatten(spec.to_json())
    return {key: then.get(key) for key in then | now if key.startswith(prefixes) and then.get(key) != now.get(key)}


def _trained_with(file: PolicyFile, spec: Spec) -> str:
    """A sentence that lists the settings to go back to, or nothing if there are none."""
    changed = _trained_values(
        file, spec, ("network.", "controller.", "env.pixels", "env.stack", *_SIZE_KEYS, *_HEAD_KEYS)
    )
    values = ", ".join(f"{key}={json.dumps(value)}" for key, value in changed.items())
    return f" It was trained with {values}." if values else ""


def _require_same_meaning(reference: str, file: PolicyFile, network: PolicyNetwork, spec: Spec, spaces: Spaces) -> None:
    """Refuse weights that have the right shapes, but whose inputs or outputs would mean something else here."""
    trained, their_spaces = Spec.model_validate(file.spec), Spaces.from_json(file.spaces)
    changed = list(_trained_values(file, spec, ("network.",)))
    differences = [key for key in changed if key in _KEYS_THAT_CHANGE_OUTPUTS]
    if trained.env.name == spec.env.name:  # on another simulator, the frames differ in any case
        differences += _trained_values(file, spec, ("env.pixels",))
    if _input_scaling(Preprocess(their_spaces, trained.network, trained.env.stack)) != _input_scaling(
        network.preprocess
    ):
        keys = [key for key in changed if key.startswith(("network.pixel", "network.motion", "network.normalize"))]
        differences += keys or [f"the observation space, {one_line(their_spaces.observation)}"]
    differences += _trained_values(file, spec, ("controller.pid", "controller.authority"))
    if their_spaces.action != spaces.action:
        differences.append(f"the action space, {one_line(their_spaces.action)}")
    elif their_spaces.logged_outputs != spaces.logged_outputs:
        differences.append("the logged actions, which its outputs stand for")
    if "c51" in (trained.agent.loss, spec.agent.loss):
        differences += _trained_values(file, spec, _HEAD_KEYS)
    if changed and not differences and not _computes_the_same(file, spec.network):
        differences = changed
    if differences:
        raise InputError(
            f"init.weights: '{reference}' would act otherwise here, since it was trained with another value of "
            f"{' and of '.join(differences)}. Keep what it was trained with, or start without its weights."
            f"{_trained_with(file, spec)}"
        )
    if (plant := spec.env.plant) and (theirs := trained.env.plant):
        for then, now in ((theirs.observed, plant.observed), (list(theirs.inputs), list(plant.inputs))):
            # A signal under another name may well mean the same, as on another plant.
            if any(name in then and then.index(name) != place for place, name in enumerate(now)):
                raise InputError(
                    f"init.weights: '{reference}' would act otherwise here, since it was trained with the signals "
                    f"{then}, and env.plant has {now}. Keep their order, or start without its weights."
                )


def _computes_the_same(file: PolicyFile, network: NetworkSpec) -> bool:
    """Whether the weights give the same values in `network` as in their own, on random observations."""
    trained, spaces = Spec.model_validate(file.spec), Spaces.from_json(file.spaces)
    stacks = {name: np.ones((8, trained.env.stack, *field.shape), field.dtype) for name, field in spaces.fields.items()}
    for name, part in spaces.observation_parts.items():  # all but the mask
        part.space.seed(0)
        stacks[name] = np.array([[part.space.sample() for _ in range(trained.env.stack)] for _ in range(8)])
    try:
        then = Policy(trained, spaces, file.weights)
    except InputError:  # the user's module has been renamed, so only the shapes can be compared
        return True
    now = Policy(trained.model_copy(update={"network": network}), spaces, file.weights)
    return np.allclose(now.values(stacks), then.values(stacks), rtol=1e-4, atol=1e-6, equal_nan=True)


def _input_scaling(preprocess: Preprocess) -> list[object]:
    learned = set(preprocess.state_dict())  # running statistics come with the weights
    found: list[object] = [(name, b.tolist()) for name, b in preprocess.named_buffers() if name not in learned]
    return [*found, *((name, part.shape, getattr(part, "pixels", None)) for name, part in preprocess.parts.items())]
