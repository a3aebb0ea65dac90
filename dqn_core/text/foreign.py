"""Saying what a file or an object is, and what to do, when it is given in place of a spec, a run or a policy."""

import os
from collections.abc import Mapping
from pathlib import Path

_SAVED_MODELS = {
    ".zip": "a zip archive, such as Stable-Baselines3 saves a model in",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".cleanrl_model"), "a torch checkpoint"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "a pickle"),
    **dict.fromkeys((".h5", ".hdf5", ".keras"), "an HDF5 or Keras file"),
    **dict.fromkeys((".npz", ".npy"), "a file of NumPy arrays"),
    ".mat": "a MATLAB file",
}
_EXPORTS = {".onnx": "an ONNX model", ".pt2": "an exported torch program", ".c": "C source"}
_NAME_IN_SPEC = {
    **dict.fromkeys((".py", ".ipynb"), "Python code. Name its simulator in a spec, as env: {id: 'MODULE:Id-v0'}"),
    ".fmu": "an FMU. Name it in a spec, under env.plant.fmu",
    ".slx": "a Simulink model. Export it as an FMU, and name that in a spec, under env.plant.fmu",
    ".mat": "a MATLAB file. Name it in a spec, under env.plant.state_space or as init.replay",
    ".safetensors": "a policy. To train on from it, name it in a spec, as init.weights",
    **dict.fromkeys((".csv", ".xlsx", ".npz", ".h5", ".hdf5"), "recorded data. Name it in a spec, as init.replay"),
}
_GIVE_A_MAKER = (
    "dqnflow builds its own simulators, for training, evaluation and each resume. Give the class, or a function that "
    "returns a new one, in place of the spec or as {'env': {'make': it}}."
)


def why_not_a_policy(reference: str) -> str | None:
    """A message for a reference that names no run, if it is some other file or a run's folder."""
    path = Path(os.path.expanduser(reference))
    if os.path.isfile(path / "run.json"):
        path = path.resolve()
        return f"'{reference}' is a run's folder. Give its name, '{path.name}', in the workspace {path.parent.parent}."
    # Stable-Baselines3 saves and loads without the suffix.
    suffix = ".zip" if os.path.isfile(f"{path}.zip") else path.suffix.lower()
    ours = "Give a run's name, or the .safetensors file of a dqnflow policy."
    if suffix in _EXPORTS:
        return f"'{reference}' is {_EXPORTS[suffix]}, which dqnflow writes but does not read. {ours}"
    if suffix in _SAVED_MODELS:
        return (
            f"'{reference}' is {_SAVED_MODELS[suffix]}, and dqnflow cannot read another library's weights. {ours} "
            "To learn from another library's agent, record its transitions, and name that file in init.replay."
        )
    return f"'{reference}' is a file, but not a policy. {ours}" if os.path.isfile(path) else None


def why_not_a_spec(path: Path) -> str | None:
    """A message for a file whose suffix shows that it is something else."""
    suffix = path.suffix.lower()
    if suffix in _NAME_IN_SPEC:
        return f"{path} is not a spec, but {_NAME_IN_SPEC[suffix]}."
    if what := (_SAVED_MODELS | _EXPORTS).get(suffix):
        return f"{path} is not a spec, but {what}. A spec is a YAML file, such as `dqnflow init` writes."
    return None


def described(value: object) -> str:
    """What an object is, in a user's words, without importing its library."""
    kind = value if isinstance(value, type) else type(value)
    if is_simulator(value) and kind is not value:
        return f"a Gymnasium environment ({type(getattr(value, 'unwrapped', value)).__name__})"
    if _descends_from(kind, "stable_baselines3"):
        return f"an object of Stable-Baselines3 ({kind.__name__})"
    if kind is value or hasattr(value, "__code__"):
        return f"the {'class' if kind is value else 'function'} {_name(value)}"
    if value is None or isinstance(value, str | bytes | int | float | list | tuple):
        return f"{value!r:.60}"
    return "a mapping" if isinstance(value, Mapping) else f"an object of the class {kind.__name__}"


def how_to_name(value: object, *, as_simulator: bool = False) -> str:
    """A sentence to append that says how a spec refers to such an object, or none if it cannot.

    `as_simulator` is for a place where a function can only be meant to make a simulator.
    """
    if (is_simulator(value) and not _is_wrapper_class(value)) or (as_simulator and callable(value)):
        found = getattr(getattr(value, "spec", None), "id", None)
        return f" {_GIVE_A_MAKER}" + (f" This one's ID is {found!r}." if found else "")
    if _descends_from(type(value), "stable_baselines3"):
        return " dqnflow trains and loads only its own agents: start from a preset, which `dqnflow presets` lists."
    if callable(value):
        return " Code goes only where a spec takes 'module:name'. functools.partial can give it arguments of any kind."
    return ""


def is_simulator(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    bases = {base.__name__ for base in kind.__mro__}
    return bool(bases & {"Env", "VectorEnv", "VecEnv"}) and hasattr(value, "step")


def _is_wrapper_class(value: object) -> bool:
    return isinstance(value, type) and any(base.__name__.endswith("Wrapper") for base in value.__mro__)


def _descends_from(kind: type, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in kind.__mro__)


def _name(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))
