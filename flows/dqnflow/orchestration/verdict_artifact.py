"""The artifact that says whether a run has passed: each requirement, each gate's conditions, and what was skipped."""

from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.signoff import condition_line, pass_rate_line, requirement_rows, result_word, run_verdict
from dqn_core.text.markdown import as_markdown, markdown_table


def verdict_artifact(outcome: RunOutcome) -> tuple[str, str]:
    """The Markdown of the artifact, and that of its card, whose lines Prefect does not wrap."""
    title = outcome.headline or "No verdict"
    body, card = [f"## {title}", as_markdown(run_verdict(outcome.stages)[1] or "")], [f"**{title}**"]
    for name, outputs in outcome.trials.items():
        header, *rows = ([as_markdown(cell) for cell in row] for row in requirement_rows(outputs))
        table = markdown_table([cell.capitalize() for cell in header], rows)
        body += [f"### Requirements of {as_markdown(name)}", table, pass_rate_line(outputs)]
    gates = [(name, each) for name in outcome.gates for each in outcome.stages[name]["conditions"]]
    if gates:
        cells = [(name, condition_line(each), result_word(each["passed"])) for name, each in gates]
        body += [
            "### Gates",
            markdown_table(["Stage", "Condition", "Result"], (map(as_markdown, row) for row in cells)),
        ]
    if skipped := outcome.skipped:
        reasons = (map(as_markdown, row) for row in skipped.items())
        body += ["### Skipped stages", markdown_table(["Stage", "Because"], reasons)]
    results = {
        "Requirements met": [each["passed"] for outputs in outcome.trials.values() for each in outputs["requirements"]],
        "Conditions that hold": [each["passed"] for _, each in gates],
    }
    card += [f"{what}: {sum(passed)} of {len(passed)}" for what, passed in results.items() if passed]
    card += [f"Stages skipped: {len(skipped)}"] if skipped else []
    return "\n\n".join(body), "\n\n".join(card)
