"""Commands that use a trained agent."""

from pathlib import Path
from typing import Annotated

import typer

from dqn_core.errors import InputError, suggest
from dqn_core.runs.workspace import Workspace
from dqn_core.seeds import fresh_seed
from dqnflow.cli.common import ArtifactPath, AsJson, Assignments, Home, Name, WhichCheckpoint, overrides_from, reporting

app = typer.Typer()

Epsilon = Annotated[float | None, typer.Option(help="The chance of a random action. Default: eval.epsilon.")]
Seed = Annotated[int, typer.Option(help="Picks the episodes. They are fresh: training evaluates on others.")]

_HOW_TO_RUN = {
    "pt2": "torch.export.load(path).module()",
    "onnx": "The graph",
    "c": "The function in {header}",
    "fmu": "The FMU",
    "m": "The function {function}",
}


@app.command("eval")
def evaluate(
    name: Name,
    episodes: Annotated[int | None, typer.Option(help="Default: eval.episodes.")] = None,
    steps: Annotated[int | None, typer.Option(help="Play for this many steps instead.")] = None,
    checkpoint: WhichCheckpoint = "best",
    epsilon: Epsilon = None,
    seed: Seed = 0,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save every step of the episodes, as .npz or .csv.")
    ] = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Score a run's policy on whole episodes."""
    from dqn_core.policy.opening import open_policy

    if episodes is not None and steps is not None:
        raise InputError("Give --episodes or --steps, not both.")
    options = {"eval.episodes": episodes, "eval.steps": steps, "eval.epsilon": epsilon}
    overrides = overrides_from(assignments, options)
    with reporting(as_json) as report:
        run = Workspace(home).run(name)
        policy, step = open_policy(run.policy_path(checkpoint), run.record()["spec"], overrides)
        from dqn_core.policy import evaluation
        from dqn_core.policy.trajectories import evaluate_and_save

        arguments = (policy, policy.spec.eval, fresh_seed(seed))
        result = evaluate_and_save(*arguments, output) if output else evaluation.evaluate(*arguments)
        found = {"name": name, "checkpoint": checkpoint, "step": step, "epsilon": policy.spec.eval.epsilon}
        found |= {**result.to_json(), "path": output and str(output)}
        successes = f"{found['success_rate']:.0%} succeeded, and " if "success_rate" in found else ""
        report(
            found,
            f"{name} ({checkpoint}, step {step:,}): {result.return_mean:,.2f} ± {found['return_std']:,.2f} over "
            f"{result.count}, from {min(result.returns):,.6g} to {max(result.returns):,.6g}; {successes}"
            f"{sum(result.truncated)} ended at a time limit.{f' They are saved in {output}.' if output else ''}",
        )


@app.command()
def render(
    name: Name,
    output: ArtifactPath = None,
    checkpoint: WhichCheckpoint = "best",
    epsilon: Epsilon = None,
    seed: Seed = 0,
    assignments: Assignments = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Record an episode as a GIF."""
    from dqn_core.policy.opening import open_policy

    if output and output.suffix.lower() != ".gif":
        raise InputError(f"--output must name a .gif file, but is '{output}'.")
    with reporting(as_json) as report:
        run = Workspace(home).run(name)
        overrides = overrides_from(assignments, {"eval.epsilon": epsilon})
        policy, step = open_policy(run.policy_path(checkpoint), run.record()["spec"], overrides)
        from dqn_core.policy.gif import record_gif

        path = output or run.artifacts_path / "gifs" / f"render-{step:09d}.gif"
        gif = record_gif(policy, path, policy.spec.gif, policy.spec.eval, fresh_seed(seed))
        report({**vars(gif), "path": str(path)}, f"{path}: {gif.frames:,} frames, score {gif.score:,.6g}.")


@app.command()
def export(
    name: Name,
    output: ArtifactPath = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="best, last, or a saved step. Default: the one that the gates judged, else best.")
    ] = None,
    as_json: AsJson = False,
    home: Home = None,
    force: Annotated[
        bool, typer.Option("--force", help="Write a policy that failed its gate. The file says so.")
    ] = False,
    format: Annotated[
        str | None, typer.Option("--format", help="pt2, onnx, c, fmu or m. Default: --output's suffix, else pt2.")
    ] = None,
) -> None:
    """Write a policy as a torch program or an ONNX graph, or the whole controller as C, an FMU or MATLAB."""
    from dqn_core.policy.file import read_policy_file
    from dqn_core.spec.model import Spec
    from dqn_core.stages.export_choice import choose_export, conditions_on
    from dqn_core.stages.shipping import export_name

    if format is None:
        format = output.suffix[1:] if output else "pt2"
        if format not in _HOW_TO_RUN:
            raise InputError(f"--output must end in .pt2, .onnx, .c, .fmu or .m, but is '{output}'.")
    if (format := format.lower()) not in _HOW_TO_RUN:
        raise InputError(f"--format: '{format}' is not an option.{suggest(format, _HOW_TO_RUN)}")
    run = Workspace(home).run(name)
    with reporting(as_json) as report:
        checkpoint, caution = choose_export(run, checkpoint, force=force)
        source = run.policy_path(checkpoint)
        file, stages = read_policy_file(source), run.status()["stages"]
        from dqn_core.policy.policy import Policy
        from dqn_core.stages.releasing import RunExport

        step, outputs = file.step, {stage: found["outputs"] for stage, found in stages.items()}
        spec, conditions = Spec.model_validate(run.record()["spec"]), conditions_on(file, run)
        path = output or run.artifacts_path / export_name(f"policy-{step:09d}", format)
        found = RunExport(Policy.load(source), spec, file, outputs, conditions, caution).write(path, format)
        test = f" {found['test_program']} checks a build of it." if "test_program" in found else ""
        mask = f", and a mask of {found['mask']}" if "mask" in found else ""
        report(
            {"name": name, "checkpoint": checkpoint, "step": step, "format": format, "path": str(path), **found},
            f"{path}: {name} ({checkpoint}, step {step:,}). {_HOW_TO_RUN[format].format(**found)} "
            f"takes {found['input']}{mask}.{test}{f' {caution}' if caution else ''}",
        )
