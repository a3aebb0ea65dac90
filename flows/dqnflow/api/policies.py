"""Functions that use a trained agent."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from dqn_core.errors import InputError, suggest
from dqn_core.runs.workspace import Workspace
from dqn_core.seeds import fresh_seed
from dqnflow.api.arguments import Overrides, PathLike, RunLike, checked, open_run, running_own_code, settings
from dqnflow.api.report import Report, read_images
from dqnflow.api.result import RunResult

if TYPE_CHECKING:
    from dqn_core.policy.policy import Policy

_HOW_TO_RUN = {
    "pt2": "torch.export.load(path).module()",
    "onnx": "The graph",
    "c": "The function in {header}",
    "fmu": "The FMU",
    "m": "The function {function}",
}


@checked(name="policy")
def load_policy(
    name: PathLike | RunResult, checkpoint: str | int = "best", *, home: PathLike | None = None
) -> "Policy":
    """A run's `best` or `last` policy, or the one saved at a step. `name` may be a `.safetensors` file."""
    from dqn_core.policy.policy import Policy

    run = name if isinstance(name, RunResult) else os.fspath(name)
    if isinstance(run, str) and run.endswith(".safetensors"):
        Workspace(home)  # makes the modules in it importable
        return Policy.load(run)
    return Policy.load(open_run(run, home).policy_path(str(checkpoint)))


@checked()
def evaluate(
    name: RunLike,
    overrides: Overrides = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    checkpoint: str | int = "best",
    epsilon: float | None = None,
    seed: int = 0,
    output: PathLike | None = None,
    home: PathLike | None = None,
) -> Report:
    """Score a run's policy on whole episodes. `output`, an `.npz` or a `.csv` file, gets every step of them."""
    from dqn_core.policy.opening import open_policy

    if episodes is not None and steps is not None:
        raise InputError("Give --episodes or --steps, not both.")
    run, checkpoint = open_run(name, home), str(checkpoint)
    with running_own_code():
        overrides = settings(overrides, {"eval.episodes": episodes, "eval.steps": steps, "eval.epsilon": epsilon})
        policy, step = open_policy(run.policy_path(checkpoint), run.record()["spec"], overrides)
        from dqn_core.policy import evaluation
        from dqn_core.policy.trajectories import evaluate_and_save

        arguments = (policy, policy.spec.eval, fresh_seed(seed))
        result = evaluate_and_save(*arguments, Path(output)) if output else evaluation.evaluate(*arguments)
    found = {"name": run.name, "checkpoint": checkpoint, "step": step, "epsilon": policy.spec.eval.epsilon}
    found |= {**result.to_json(), "path": output and os.fspath(output)}
    successes = f"{found['success_rate']:.0%} succeeded, and " if "success_rate" in found else ""
    return Report(
        found,
        f"{run.name} ({checkpoint}, step {step:,}): {result.return_mean:,.2f} ± {found['return_std']:,.2f} over "
        f"{result.count}, from {min(result.returns):,.6g} to {max(result.returns):,.6g}; {successes}"
        f"{sum(result.truncated)} ended at a time limit.{f' They are saved in {output}.' if output else ''}",
    )


@checked()
def render(
    name: RunLike,
    output: PathLike | None = None,
    overrides: Overrides = None,
    *,
    checkpoint: str | int = "best",
    epsilon: float | None = None,
    seed: int = 0,
    home: PathLike | None = None,
) -> Report:
    """Record an episode as a GIF, by default among the run's artifacts."""
    from dqn_core.policy.opening import open_policy

    if output and Path(output).suffix.lower() != ".gif":
        raise InputError(f"--output must name a .gif file, but is '{output}'.")
    run = open_run(name, home)
    with running_own_code():
        overrides = settings(overrides, {"eval.epsilon": epsilon})
        policy, step = open_policy(run.policy_path(str(checkpoint)), run.record()["spec"], overrides)
        from dqn_core.policy.gif import record_gif

        path = Path(output or run.artifacts_path / "gifs" / f"render-{step:09d}.gif")
        gif = record_gif(policy, path, policy.spec.gif, policy.spec.eval, fresh_seed(seed))
    text = f"{path}: {gif.frames:,} frames, score {gif.score:,.6g}."
    return Report({**vars(gif), "path": str(path)}, text, read_images([path]))


@checked()
def export(
    name: RunLike,
    output: PathLike | None = None,
    *,
    format: str | None = None,
    checkpoint: str | int | None = None,
    force: bool = False,
    home: PathLike | None = None,
) -> Report:
    """Write a policy as a torch program or an ONNX graph, or the whole controller as C, an FMU or MATLAB.

    A policy that failed its gate is refused without `force`.
    """
    from dqn_core.policy.file import read_policy_file
    from dqn_core.spec.model import Spec
    from dqn_core.stages.export_choice import choose_export, conditions_on
    from dqn_core.stages.shipping import export_name

    if format is None:
        format = Path(output).suffix[1:] if output else "pt2"
        if format not in _HOW_TO_RUN:
            raise InputError(f"--output must end in .pt2, .onnx, .c, .fmu or .m, but is '{output}'.")
    if (format := format.lower()) not in _HOW_TO_RUN:
        raise InputError(f"--format: '{format}' is not an option.{suggest(format, _HOW_TO_RUN)}")
    run = open_run(name, home)
    which, caution = choose_export(run, None if checkpoint is None else str(checkpoint), force=force)
    source = run.policy_path(which)
    file, stages = read_policy_file(source), run.status()["stages"]
    from dqn_core.policy.policy import Policy
    from dqn_core.stages.releasing import RunExport

    step, outputs = file.step, {stage: found["outputs"] for stage, found in stages.items()}
    spec, conditions = Spec.model_validate(run.record()["spec"]), conditions_on(file, run)
    path = Path(output or run.artifacts_path / export_name(f"policy-{step:09d}", format))
    with running_own_code():
        found = RunExport(Policy.load(source), spec, file, outputs, conditions, caution).write(path, format)
    test = f" {found['test_program']} checks a build of it." if "test_program" in found else ""
    mask = f", and a mask of {found['mask']}" if "mask" in found else ""
    return Report(
        {"name": run.name, "checkpoint": which, "step": step, "format": format, "path": str(path), **found},
        f"{path}: {run.name} ({which}, step {step:,}). {_HOW_TO_RUN[format].format(**found)} "
        f"takes {found['input']}{mask}.{test}{f' {caution}' if caution else ''}",
    )
