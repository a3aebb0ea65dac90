"""A run's outcome as MLflow's tags, and as a line of the run's description."""

import re

from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.signoff import met_text, result_word, worst_text
from dqn_core.text.markdown import as_markdown
from dqn_core.text.safe_text import printable

RESULT = "dqnflow.result"
VERDICT = "dqnflow.verdict"
VERDICT_TAGS = (RESULT, VERDICT, "dqnflow.gate.", "dqnflow.requirement.")
"""How the keys of these tags begin."""

_LINE_IN_NOTE = re.compile(r"^\*\*Verdict of dqnflow:\*\* .*\n{0,2}", re.MULTILINE)
_MAX_LINE_LENGTH = 1000


def verdict_tags(outcome: RunOutcome) -> dict[str, str]:
    tags = {RESULT: outcome.result, VERDICT: " ".join(outcome.sentences())}
    tags |= {f"dqnflow.gate.{name}": conditions for name, conditions in outcome.gates.items()}
    for name, outputs in outcome.trials.items():
        for number, each in enumerate(outputs["requirements"], 1):
            figures = f"worst {worst_text(each)}, met in {met_text(each)}"
            text = f"{result_word(each['passed'])}: {each['requirement']} ({figures})"
            tags[f"dqnflow.requirement.{name}.{number}"] = text
    return {key: printable(value) for key, value in tags.items() if value}


def with_verdict(note: str, verdict: str | None) -> str:
    """A description that opens with this verdict, in place of any earlier one. The rest is kept."""
    rest = _LINE_IN_NOTE.sub("", note)
    if not verdict:
        return rest
    shown = verdict if len(verdict) <= _MAX_LINE_LENGTH else f"{verdict[:_MAX_LINE_LENGTH]}..."
    return f"**Verdict of dqnflow:** {as_markdown(shown)}\n\n{rest}"
