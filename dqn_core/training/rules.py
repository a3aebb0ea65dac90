"""Stop rules and save rules. Both depend on the run's state alone, so they fire alike after a resume."""

from collections.abc import Iterable
from typing import Any

from dqn_core.spec.rules import Rules, SaveRules
from dqn_core.training.scores import Scores

Figures = dict[str, Any]

_COUNTS = ("steps", "episodes", "seconds")
_PER_EPISODE = ("episode_return", "average_return", "average_length")


def figures(step: int, scores: Scores, seconds: float) -> Figures:
    """The present value of everything that a rule can name, or None where there is none yet."""
    full = scores.window_is_full
    return {
        "steps": step,
        "episodes": scores.episodes,
        "episode_return": scores.episode_return,
        "average_return": scores.average_return if full else None,
        "average_length": scores.average_length if full else None,
        "eval_return": scores.eval_return,
        "seconds": seconds,
        "evaluations": scores.evaluations,
    }


def _met(rules: Rules, now: Figures, names: Iterable[str]) -> list[str]:
    limits = ((name, getattr(rules, name)) for name in names)
    return [name for name, limit in limits if limit is not None and now[name] is not None and now[name] >= limit]


def stop_reason(rules: Rules, now: Figures, section: str = "stop") -> str | None:
    for name in _met(rules, now, Rules.model_fields):
        return f"reached {section}.{name} = {getattr(rules, name):,.10g}"
    return None


def has_reached_a_score(rules: Rules, now: Figures) -> bool:
    return bool(_met(rules, now, (*_PER_EPISODE, "eval_return")))


def should_save(rules: SaveRules, before: Figures, now: Figures) -> bool:
    """Whether a count has passed a multiple of its rule's value, or a new score has met its rule."""
    periods = ((name, getattr(rules, name)) for name in _COUNTS)
    return bool(
        any(period and now[name] // period > before[name] // period for name, period in periods)
        or (now["episodes"] > before["episodes"] and _met(rules, now, _PER_EPISODE))
        or (now["evaluations"] > before["evaluations"] and _met(rules, now, ["eval_return"]))
    )
