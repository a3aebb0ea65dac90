"""The names that users may give their own metrics."""

import re
from collections.abc import Mapping
from typing import TypeVar

from dqn_core.errors import InputError

T = TypeVar("T")

EVALUATION_FIGURES = ("return_mean", "return_std", "return_min", "return_max", "length_mean", "avg_max_q")

_BUILT_IN = {
    "episode": "return|return_avg|length|q0",
    "eval": "|".join(EVALUATION_FIGURES),
    "train": "loss|q_mean|td_error|n_step|epsilon|noise_sigma|temperature|entropy|pid/.+/k[pid]"
    "|value_loss|approx_kl|clip_fraction|explained_variance|horizon|failed|with_gradient",
    "perf": "steps_per_s",
    "system": "rss_mb",
    "replay": "bytes",
    "pipeline": "phase",
    "simulator": "restarts",
    "time": "(total|startup|simulator|acting|storing|sampling|update(_wait)?|loop|checkpoint|(end_)?stages"
    "|orchestration|shutdown)_s",
    "diagnostics": "(grad_norm|update_ratio|dead_units)/.+|td_error/(mean|max)",
}
"""A pattern for the rest of a built-in metric's name, by the name's first part."""
BUILT_IN_PREFIXES = frozenset(_BUILT_IN)

_NAME = re.compile(r"\w[\w -]*([./]\w[\w -]*)*")
_MAX_LENGTH = 250


def check_metric_name(name: str, prefix: str = "") -> str:
    """Refuse a name that MLflow would. One bad name there fails its entire batch of points."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(prefix + name) > _MAX_LENGTH:
        raise InputError(f"'{name}' cannot name a metric. Use letters, digits, spaces and _ - . /")
    return name


def is_built_in_metric(name: str) -> bool:
    prefix, _, rest = name.partition("/")
    return prefix in _BUILT_IN and bool(re.fullmatch(_BUILT_IN[prefix], rest))


def joined_metrics(first: Mapping[str, T], second: Mapping[str, T]) -> dict[str, T]:
    """Join two sets of an algorithm's metrics. A name in both is refused, since one value would be lost."""
    if shared := sorted(first.keys() & second.keys()):
        raise InputError(f"The algorithm already logs 'train/{shared[0]}'. Give your metric another name.")
    return {**first, **second}
