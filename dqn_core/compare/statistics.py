"""The interquartile mean and its stratified bootstrap interval (Agarwal et al. 2021)."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

MIN_BOOTSTRAP_SCORES = 8
"""With this many scores the bootstrap covers the truth about 93% of the time; with 3, 74%, and with 6, 89%."""
_RESAMPLES = 2000


class ScoreInterval(NamedTuple):
    low: float
    high: float
    kind: Literal["range", "95% CI"]


def iqm(scores: np.ndarray) -> np.ndarray:
    """The mean over the last axis, without its lowest and its highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.asarray(np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1))


def iqm_interval(strata: Sequence[np.ndarray]) -> ScoreInterval | None:
    """An interval for the IQM of all scores. Each stratum, such as a game, is resampled on its own.

    It is the 95% percentile bootstrap. With too few scores for that, it is the range: from the IQM that each
    stratum's least score would give, to that of its greatest. None if a stratum has a single score, since its spread
    is then unknown, and not zero.
    """
    if min(map(len, strata)) < 2:
        return None
    if sum(map(len, strata)) < MIN_BOOTSTRAP_SCORES:
        low, high = (
            iqm(np.concatenate([np.full(len(scores), end(scores)) for scores in strata]))
            if strata[1:]
            else end(strata[0])
            for end in (np.min, np.max)
        )
        return ScoreInterval(float(low), float(high), "range")
    rng = np.random.default_rng(0)  # so that the same runs, in any order, give the same table
    ordered = sorted(np.sort(scores).tolist() for scores in strata)
    resampled = np.concatenate([rng.choice(scores, (_RESAMPLES, len(scores))) for scores in ordered], axis=1)
    low, high = np.percentile(iqm(resampled), [2.5, 97.5])
    return ScoreInterval(float(low), float(high), "95% CI")


def mean_by_seed(seeds: Sequence[int], values: np.ndarray) -> np.ndarray:
    """Average the last axis by seed. Runs that repeat a seed are one sample, not several."""
    return np.stack([values[..., np.equal(seeds, seed)].mean(axis=-1) for seed in dict.fromkeys(seeds)], axis=-1)
