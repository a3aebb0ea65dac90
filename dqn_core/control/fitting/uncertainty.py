"""How well a log determines fitted values, when its errors are correlated in time."""

import itertools
from typing import NamedTuple

import numpy as np

_RANK_TOLERANCE = 1e-4  # of a slope's length: what is smaller may be the error of the differences
_CLEAR_GAIN = 2.0  # in log-likelihood, for drift to be believed
_MAX_REGRESSORS = 16


class ErrorModel(NamedTuple):
    """One output's errors as white noise plus a drift of first order, whose covariance is variance (I + ratio K).

    K, the drift's correlations, has a tridiagonal inverse at any times, which `precision` holds as SciPy's bands.
    """

    variance: float
    ratio: float
    precision: np.ndarray

    def deviations(self, weights: np.ndarray) -> np.ndarray:
        """The standard deviation of the errors' sum, for each column of `weights`."""
        from scipy.linalg import solveh_banded

        spread = weights + self.ratio * solveh_banded(self.precision, weights)
        return np.asarray(np.sqrt(self.variance * np.sum(weights * spread, axis=0)))


def fit_error_model(errors: np.ndarray, slopes: np.ndarray, intervals: np.ndarray) -> ErrorModel:
    """Estimate the errors' model by restricted maximum likelihood, which allows for the drift that the fit has taken
    for signal. `intervals` are the seconds between rows, and infinite between stretches."""
    from scipy.linalg import cho_solve_banded, cholesky_banded, orth

    basis = orth(_normalized(slopes[:, :_MAX_REGRESSORS]), _RANK_TOLERANCE)
    columns, freedom = np.column_stack([basis, errors]), len(errors) - basis.shape[1]
    within = intervals[np.isfinite(intervals) & (intervals > 0)]
    usual = float(np.median(within)) if within.size else 1.0

    def scored(seconds: float, ratio: float) -> tuple[float, ErrorModel]:
        precision, log_determinant = _drift_precision(np.exp(-np.maximum(intervals, usual / 100) / seconds))
        factor = cholesky_banded(precision + np.array([[0], [ratio]]))
        scaled = precision[1, :, None] * columns
        scaled[1:] += precision[0, 1:, None] * columns[:-1]
        scaled[:-1] += precision[0, 1:, None] * columns[1:]
        gram = columns.T @ cho_solve_banded((factor, False), scaled)
        regressors = np.linalg.slogdet(gram[:-1, :-1])[1]
        variance = np.exp(np.linalg.slogdet(gram)[1] - regressors) / freedom + 1e-300
        total = freedom * np.log(variance) + 2 * np.log(factor[1]).sum() - log_determinant + regressors
        return -total / 2, ErrorModel(variance, ratio, precision)

    times = np.geomspace(usual / 2, max(within.sum(), usual), 12)
    white = scored(usual, 0)
    drifting = max(
        (scored(*pair) for pair in itertools.product(times, np.geomspace(0.01, 1e5, 15))), key=lambda s: s[0]
    )
    return drifting[1] if drifting[0] > white[0] + _CLEAR_GAIN else white[1]


def _drift_precision(correlations: np.ndarray) -> tuple[np.ndarray, float]:
    """The bands and the log-determinant of K⁻¹, for a drift with these correlations between neighbours."""
    inverse = 1 / (1 - correlations**2)
    diagonal = np.append(1, inverse) + np.append(inverse - 1, 0)
    return np.array([np.append(0, -correlations * inverse), diagonal]), float(np.log(inverse).sum())


def _normalized(columns: np.ndarray) -> np.ndarray:
    return np.asarray(columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-300))


class Separation(NamedTuple):
    """How far a parameter's effect on the log differs from what the other values can do."""

    share: float
    """The part of its slope that theirs cannot make up, from 0 to 1."""
    partners: np.ndarray
    """The indices of those that make up the rest."""
    influence: np.ndarray
    """How much each error moves the fitted value."""

    @property
    def is_determined(self) -> bool:
        return self.share > _RANK_TOLERANCE


def separation(slopes: np.ndarray, index: int) -> Separation:
    """Regress one column of `slopes` on the others."""
    unit = _normalized(slopes)
    own, others = unit[:, index], unit * (np.arange(unit.shape[1]) != index)
    weights = np.linalg.lstsq(others, own, _RANK_TOLERANCE / 10)[0]
    rest = own - others @ weights
    influence = rest / max(rest @ slopes[:, index], 1e-300)
    return Separation(float(np.linalg.norm(rest)), np.flatnonzero(np.abs(weights) > 0.1), influence)


def standard_errors(
    errors: np.ndarray, is_read: np.ndarray, slopes: np.ndarray, influences: np.ndarray, clock: np.ndarray
) -> np.ndarray:
    """The standard error for each of `influences`. Arrays are by row and output; `clock` has stretch and time."""
    parts = []
    for output, rows in enumerate(is_read.T):
        stretches, times = clock[rows].T
        intervals = np.where(np.diff(stretches), np.inf, np.diff(times))
        model = fit_error_model(errors[rows, output], slopes[rows, output], intervals)
        parts.append(model.deviations(influences[rows, output]))
    unit = _normalized(errors)
    alike = np.maximum(np.abs(unit.T @ unit), np.eye(len(parts)))  # outputs that err together tell less than each alone
    return np.asarray(np.sqrt(np.einsum("ap,ab,bp->p", parts, alike, parts)))


def independent_errors(errors: np.ndarray, blocks: int) -> float:
    """About how many independent errors these are worth, by the scatter of their means over `blocks` parts."""
    means = [part.mean() for part in np.array_split(errors, min(blocks, len(errors)))]
    return float(min(len(errors), len(means) * np.mean(errors**2) / (np.mean(np.square(means)) + 1e-300)))
