"""Fitting a plant's parameters to a log, and saying how far the result can be trusted."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import get_args

import numpy as np

from dqn_core.control.fitting.replay import LogReplay, in_pieces, usable_part
from dqn_core.control.fitting.search import LeastSquares
from dqn_core.control.fitting.uncertainty import Separation, independent_errors, separation, standard_errors
from dqn_core.datasets.signal_log import SignalLog, read_signal_log
from dqn_core.errors import InputError, suggest
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.fit import FitArguments, FitResult, Start
from dqn_core.spec.plant import Plant

logger = logging.getLogger(__name__)

_INITIAL_STATES = "the initial states"
_FOLDS, _BLOCKS = 3, 12
_POOR_PERCENT = 50
_RUNAWAY = 10  # times an output's spread
_MIN_PIECE_ROWS = 12

_Solution = tuple[LeastSquares, np.ndarray]


def plant_to_fit(env: EnvSpec, names: list[str]) -> Plant:
    """The plant with `env.kwargs` applied. It must have the parameters `names`."""
    if not env.plant:
        raise InputError("fit needs a model with parameters, in env.plant.")
    for name in names:
        if name not in env.plant.parameters:
            hint = suggest(name, env.plant.parameters) or " Name it there with a first guess, and use it in the model."
            raise InputError(f"'{name}' is not in env.plant.parameters, so it cannot be fitted.{hint}")
    return env.plant.with_parameters(env.kwargs)


def open_log(plant: Plant, arguments: FitArguments, key: str) -> SignalLog:
    """Read the part of a log that a fit uses. `key` is where the user maps its columns."""
    return usable_part(read_signal_log(arguments, plant, key), plant, arguments.parameters)


@np.errstate(all="ignore")  # many of the points that are tried make the model run away
def fit_parameters(plant: Plant, log: SignalLog, names: Sequence[str]) -> FitResult:
    """Fit the named parameters by least squares on the simulated outputs. Their nominal values are the first guess."""
    for notice in log.notices:
        logger.warning("%s: %s", log.label, notice)
    with ExitStack() as stack:
        best, piece_rows = _best_way_to_start(plant, log, names, stack), None
        if (not best or _is_poor(best[0])) and (unstable := _fit_in_pieces(plant, log, names, stack)):
            best, piece_rows = unstable
        if not best:
            raise InputError(
                f"'{plant.name}' runs away or fails on the inputs of {log.label}, whatever values are tried. Check "
                "its equations, the units and the first guesses."
            )
        problem, point = best
        point, free = _hold_unfelt(problem, point)
        unfelt = [name for name, is_free in zip(names, free, strict=False) if not is_free]
        separations, errors = _uncertainty(problem, point, free)
        point, free = _round_delays(problem, point, free)
        percents = _held_out_percents(problem, point, free)
    result = FitResult(
        parameters=dict(zip(names, point.tolist(), strict=False)),
        standard_errors={
            name: float(error) if each.is_determined and math.isfinite(error) else None
            for name, each, error in zip(names, separations, errors, strict=True)
        },
        fit_percent=min(percents),
        fit_percent_by_output=dict(zip(log.output_names, percents, strict=True)),
        unfelt=unfelt,
        confounded=_confounded(names, separations, errors > np.abs(point[: len(names)]) / 2),
        start=problem.replay.start,
        piece_rows=piece_rows,
        initial_states=point[len(names) :].tolist(),
    )
    for warning in _warnings(result, problem.guess):
        logger.warning("%s: %s", log.label, warning)
    return result


def _best_way_to_start(
    plant: Plant, log: SignalLog, names: Sequence[str], stack: ExitStack, starts: Sequence[Start] = get_args(Start)
) -> _Solution | None:
    """Fit with the spec's initial states, and with estimated ones. The simplest that is not clearly worse counts."""
    best: _Solution | None = None
    for start in starts:
        replay = stack.enter_context(closing(LogReplay(plant, log, names, start)))
        if not replay.is_worth_trying:
            continue
        problem = LeastSquares(replay)
        hint, is_settled = (best[1][: len(names)], best[0].is_only_noise(best[1])) if best else (None, False)
        if (point := problem.search(hint, widely=not is_settled)) is not None:
            point = problem.polish(point)
            if not best or _is_clearly_better(problem, point, best[0]):
                best = problem, point
    return best


def _is_poor(problem: LeastSquares) -> bool:
    return bool((problem.noise > (1 - _POOR_PERCENT / 100) * np.nanstd(problem.readings, axis=0)).any())


def _fit_in_pieces(
    plant: Plant, log: SignalLog, names: Sequence[str], stack: ExitStack
) -> tuple[_Solution, int] | None:
    """Fit an unstable model to pieces of the log that end before it runs away. Return their length too.

    Short pieces flatter any model, so the result counts only if it does run away from the whole log.
    """
    whole = stack.enter_context(closing(LogReplay(plant, log, names, "estimated")))
    guess = whole.first_guess()

    def rows_until_runaway(values: np.ndarray) -> int | None:
        errors = np.abs(whole.predict(np.concatenate([values, guess[len(names) :]])[None])[0] - log.readings)
        is_lost = (~(errors < _RUNAWAY * np.nanstd(log.readings, axis=0)) & np.isfinite(log.readings)).any(1)
        lost = [
            int(part.argmax())
            for number in range(len(log.stretches))
            if (part := is_lost[whole.clock[:, 0] == number]).any()
        ]
        return max(min(lost), _MIN_PIECE_ROWS) if lost else None

    if not (rows := rows_until_runaway(guess[: len(names)])):
        return None
    best = _best_way_to_start(plant, in_pieces(log, plant, names, rows), names, stack, ["estimated"])
    return (best, rows) if best and not _is_poor(best[0]) and rows_until_runaway(best[1][: len(names)]) else None


def _is_clearly_better(problem: LeastSquares, point: np.ndarray, simpler: LeastSquares) -> bool:
    """Akaike's test with a margin, counting correlated errors only for what they are worth."""
    further, errors = len(point) - len(simpler.guess), problem.errors(point[None])[0]
    counts = [
        independent_errors(column[is_read], max(10, 4 * further))
        for column, is_read in zip(errors.T, problem.is_read.T, strict=True)
    ]
    return bool(2 * np.log(simpler.noise / problem.noise) @ counts > 2 * further + 6)


def _hold_unfelt(problem: LeastSquares, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the parameters whose doubling would be lost in the noise, and put back the first guess where that is too."""
    sizes = np.max([np.abs(point), np.abs(problem.guess), problem.units], axis=0)
    free = np.linalg.norm(problem.slopes(point)[problem.is_read], axis=0) * sizes > 1
    free[len(problem.replay.names) :] = True
    for index in np.flatnonzero(~free):
        restored = problem.solve(np.where(np.arange(len(point)) == index, problem.guess, point), free=free)
        if np.subtract(*problem.costs(np.array([restored, point]))) < 9:
            point = restored
    return point, free


def _uncertainty(problem: LeastSquares, point: np.ndarray, free: np.ndarray) -> tuple[list[Separation], np.ndarray]:
    is_read, slopes = problem.is_read, problem.slopes(point) * free
    separations = [separation(slopes[is_read], index) for index in range(len(problem.replay.names))]
    influences = np.zeros((*is_read.shape, len(separations)))
    influences[is_read] = np.transpose([each.influence * each.is_determined for each in separations])
    errors = problem.errors(point[None])[0]
    return separations, standard_errors(errors, is_read, slopes, influences, problem.replay.clock)


def _round_delays(problem: LeastSquares, point: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round the delays of actuators and sensors to whole samples, and fit the other values to that."""
    replay = problem.replay
    is_whole = np.pad(replay.is_whole_delay, (0, len(point) - len(replay.names)))
    if not is_whole.any():
        return point, free
    rounded = np.round(np.round(point / replay.plant.sample_time) * replay.plant.sample_time, 12)
    return problem.solve(np.where(is_whole, rounded, point), free=free & ~is_whole), free & ~is_whole


def _held_out_percents(problem: LeastSquares, point: np.ndarray, free: np.ndarray) -> list[float]:
    """MATLAB's fit percent of each output, where each block of rows is predicted by parameters fitted without it."""
    is_any_read = problem.is_read.any(1)
    folds = (np.cumsum(is_any_read) - 1) * _BLOCKS // is_any_read.sum() % _FOLDS
    parameters = free & (np.arange(len(point)) < len(problem.replay.names))
    errors = np.zeros_like(problem.readings)
    for fold in range(_FOLDS):
        refitted = problem.solve(point, folds != fold, parameters, tolerance=1e-5)
        errors[folds == fold] = problem.errors(refitted[None])[0, folds == fold] * problem.noise
    spreads = np.nanstd(problem.readings, axis=0) * np.sqrt(problem.is_read.sum(0))
    return list(np.nan_to_num(100 * (1 - np.linalg.norm(errors, axis=0) / spreads), nan=-1e6).clip(-1e6).tolist())


def _confounded(names: Sequence[str], separations: list[Separation], is_vague: np.ndarray) -> list[list[str]]:
    """The groups of parameters that the log cannot tell apart, or so poorly that one's error is half its size."""
    groups: list[set[int]] = []
    for index, each in enumerate(separations):
        if each.partners.size and (not each.is_determined or (is_vague[index] and each.share < 0.1)):
            group = {index, *np.minimum(each.partners, len(names)).tolist()}
            touched = [other for other in groups if other & group]
            groups = [*(other for other in groups if other not in touched), group.union(*touched)]
    return [[[*names, _INITIAL_STATES][index] for index in sorted(group)] for group in groups]


def _warnings(result: FitResult, guess: np.ndarray) -> Iterator[str]:
    for name in result.unfelt:
        yield f"it does not feel '{name}', so {result.parameters[name]:g} is only a guess. Log a test that shows it."
    for *others, last in result.confounded:
        yield f"it cannot tell {', '.join(others)} and {last} apart. Fit fewer of them, or log a richer test."
    for (name, value), first in zip(result.parameters.items(), guess, strict=False):
        if value * first < 0:
            yield f"'{name}' is {value:.4g}, of the other sign than its first guess."
    if result.piece_rows:
        yield f"the model is unstable, so it is fitted and judged on pieces of {result.piece_rows} rows."
    if result.fit_percent < _POOR_PERCENT:
        yield f"the model fits only {result.fit_percent:.0f}%. Check its equations, the units and the first guesses."
