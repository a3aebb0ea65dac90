import pytest

from dqn_core.errors import RunError
from dqn_core.spec.edges import Condition, substitute

OUTPUTS = {
    "trial": {"score": 5, "mode": "fast", "ok": True, "never": None, "a": {"b": 2.5}, "eval/x": 1},
    "grid": [{"score": 1}, {"score": 7}],
}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("trial.score > 4.5", True),
        ("trial.score>5", False),
        ("trial.score >= 5", True),
        ("trial.score < -1e3", False),
        ("trial.score <= 1_000", True),
        ("trial.score != 5.0", False),
        ("trial.mode == fast", True),
        ("trial.mode == 'slow one'", False),
        ("trial.ok == true", True),
        ("trial.never == null", True),
        ("trial.never < 3", False),
        ("trial.never >= 3", False),
        ("trial.a.b == 2.5", True),
        ("trial.eval/x == 1", True),
        ("grid.score > 0", True),
        ("grid.score < 5", False),
    ],
)
def test_conditions(text, holds):
    assert (Condition.parse(text).why_false(OUTPUTS) is None) == holds


@pytest.mark.parametrize(
    "text", ["score > 5", "trial.score = 5", "trial.score > five", "trial.a > 1 and trial.b > 2", "__import__('os')"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"must read STAGE\.KEY OP VALUE|followed by a number"):
        Condition.parse(text)


def test_a_false_condition_says_what_it_found_and_a_missing_key_is_named():
    assert (
        Condition.parse("grid.score < 5").why_false(OUTPUTS) == "'grid.score < 5' is false: score is 7 in combination 1"
    )
    with pytest.raises(RunError, match=r"stage 'trial' has no output 'scor'\. Did you mean 'score'"):
        Condition.parse("trial.scor > 1").why_false(OUTPUTS)
    with pytest.raises(RunError, match="which is not a number"):
        Condition.parse("trial.mode > 1").why_false(OUTPUTS)


def test_references_keep_their_type_alone_and_stay_text_unless_they_name_a_stage():
    given = {"a": "${trial.score}", "b": ["is ${trial.mode}!", {"c": "${grid.score}"}], "d": "${HOME} ${other.key}"}
    assert substitute(given, OUTPUTS, OUTPUTS) == {"a": 5, "b": ["is fast!", {"c": [1, 7]}], "d": given["d"]}
