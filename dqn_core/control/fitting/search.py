"""Finding the parameters, and the initial states, with which a replay comes closest to its log."""

from collections.abc import Iterator

import numpy as np

from dqn_core.control.fitting.replay import LogReplay

_DIFFERENCE = 1e-3  # long enough that neither a solver's error nor a rounded output hides the slope
_LINEAR_BELOW = 0.01  # of a first guess: a parameter moves by factors above this size, so it can still pass 0
_DECADES = 2  # on each side of a first guess, within which further starts are drawn
_DRAWN_STARTS = 5
_MAX_ITERATIONS = 60
_PULL = (
    0.01  # towards the first guess, in the noise's deviations for each factor of e. It settles what a log leaves open
)
_SAME_COST = 1.01
_CLOSE = 0.01  # the share of the outputs' variance that a fit may leave, for three starts that agree to end the search


class LeastSquares:
    """The weighted errors of a replay. A point is its parameters, and then the initial states that it estimates.

    The solver sees asinh(value / unit) of each, so that values of any size and either sign move alike.
    """

    def __init__(self, replay: LogReplay) -> None:
        self.replay, self.readings = replay, replay.log.readings
        self.is_read = np.isfinite(self.readings)
        self.guess, self._count = replay.first_guess(), len(replay.names)
        self._spreads = np.nanstd(self.readings, axis=0)
        self.noise = self._spreads
        """The size of each output's errors, by which they are divided. It is the output's spread until `polish`."""
        self._is_delay = np.pad(replay.is_delay, (0, len(self.guess) - self._count))
        self.units = np.concatenate([_LINEAR_BELOW * np.abs(self.guess[: self._count]), replay.state_sizes()])
        self.units[self._is_delay] = replay.step
        for index in np.flatnonzero(self.units == 0).tolist():
            self.units[index] = self._smallest_felt_change(index)

    def errors(self, points: np.ndarray) -> np.ndarray:
        """The weighted errors of each point, by row and output. They are 0 where a reading is missing."""
        return np.where(self.is_read, (self.replay.predict(points) - self.readings) / self.noise, 0)

    def costs(self, points: np.ndarray) -> np.ndarray:
        sums = [np.square(self.errors(part)).sum((1, 2)) for part in np.array_split(points, len(points) // 32 + 1)]
        return np.asarray(np.nan_to_num(np.concatenate(sums), nan=np.inf, posinf=np.inf))

    def slopes(self, point: np.ndarray, free: np.ndarray | None = None) -> np.ndarray:
        """The derivatives of the weighted errors by row, output and value, for the values that are `free`.

        No stretch feels another's initial states, so one replay moves a state in all stretches at once.
        """
        indices, groups = np.arange(len(point)), self.replay.groups
        indices = indices if free is None else indices[free]
        moved, places = np.unique(groups[indices], return_inverse=True)
        steps = _DIFFERENCE * np.hypot(point, self.units) * (groups == moved[:, None])
        above, below = point + steps, np.where(self._is_delay, np.maximum(point - steps, 0), point - steps)
        higher, lower = np.split(self.errors(np.vstack([above, below])), 2)
        slopes = np.moveaxis(higher - lower, 0, -1)[..., places] / (above - below)[places, indices]
        return np.asarray(np.nan_to_num(slopes, posinf=0, neginf=0) * self.replay.feels(indices)[:, None])

    def solve(
        self, start: np.ndarray, rows: np.ndarray | None = None, free: np.ndarray | None = None, tolerance: float = 1e-8
    ) -> np.ndarray:
        """The nearest point of least cost over `rows`, moving the values that are `free`. Both default to all."""
        from scipy.optimize import least_squares

        free = np.ones(len(start), bool) if free is None else free
        used = self.is_read if rows is None else self.is_read & rows[:, None]
        if not free.any():
            return start
        units = self.units[free]
        origin, guess = np.arcsinh(start[free] / units), np.arcsinh(self.guess[free] / units)
        pull = _PULL * (0.01 if self.noise is self._spreads else 1) * np.eye(len(units))

        def point_at(move: np.ndarray) -> np.ndarray:
            point = start.copy()
            point[free] = units * np.sinh(origin + move)
            return np.where(self._is_delay, np.maximum(point, 0), point)

        def residuals(move: np.ndarray) -> np.ndarray:
            return np.concatenate([self.errors(point_at(move)[None])[0][used], pull @ (origin + move - guess)])

        def jacobian(move: np.ndarray) -> np.ndarray:
            return np.vstack([self.slopes(point_at(move), free)[used] * units * np.cosh(origin + move), pull])

        # Moves count from 0, and just inside the bounds, so that SciPy's first step is a factor of e at most.
        origin = np.where(self._is_delay[free], np.maximum(origin, 1e-6), origin)
        bounds = np.where(self._is_delay[free], -origin, -np.inf), np.inf
        if not np.isfinite(residuals(zero := np.zeros(len(units)))).all():
            return start
        found = least_squares(residuals, zero, jacobian, bounds, ftol=tolerance, gtol=None, max_nfev=_MAX_ITERATIONS)
        return point_at(found.x)

    def search(self, hint: np.ndarray | None = None, *, widely: bool = True) -> np.ndarray | None:
        """The best point from `hint`, which has parameters, and with `widely` from further starts too.

        It is None if the model runs away from all of them.
        """
        best, lowest, found = None, np.inf, 0
        for start in self._starts(hint, widely):
            point = self.solve(start, tolerance=1e-3)
            cost = self.costs(point[None])[0]
            found += bool(cost < lowest * _SAME_COST)
            if cost * _SAME_COST < lowest:  # of equals, the one from nearest the guess stays
                best, lowest, found = point, cost, 1
            if best is not None and ((found >= 3 and lowest < _CLOSE * self.is_read.sum()) or self.is_only_noise(best)):
                break
        return best

    def polish(self, point: np.ndarray) -> np.ndarray:
        """Weigh each output by the size of its errors, as maximum likelihood does, and solve to the end."""
        for again in range(3):
            sizes = np.sqrt(np.square(self.errors(point[None])[0]).sum(0) / self.is_read.sum(0)) * self.noise
            before, self.noise = self.noise, np.maximum(sizes, 1e-6 * self._spreads)
            if again and np.allclose(before, self.noise, rtol=0.05, atol=0):
                break
            point = self.solve(point)
        return point

    def _starts(self, hint: np.ndarray | None, widely: bool) -> Iterator[np.ndarray]:
        count, guess = self._count, self.guess
        if hint is not None:
            yield np.concatenate([hint, guess[count:]])
        if not widely:
            return
        yield guess
        point = guess  # a wrong frequency matches no cycle of a long log, but the first ones lead to the right one
        for share in (1 / 27, 1 / 9, 1 / 3):
            point = self.solve(point, self.replay.progress <= share, tolerance=1e-2)
        yield point
        sizes, signs = np.split(np.random.default_rng(0).random((min(32 * count, 128), 2 * count)), 2, axis=1)
        values = guess[:count] * 10 ** (_DECADES * (2 * sizes - 1)) * np.where(signs < 0.25 / count, -1, 1)
        delays = self.replay.step * (self.replay.duration / 3 / self.replay.step) ** np.sqrt(sizes)
        points = np.tile(guess, (len(values), 1))
        points[:, :count] = np.where(self._is_delay[:count], delays, values)
        yield from points[np.argsort(self.costs(points), kind="stable")[:_DRAWN_STARTS]]

    def is_only_noise(self, point: np.ndarray) -> bool:
        """Whether no other start can do better, since the errors are tiny, or unrelated from one row to the next."""
        errors = self.errors(point[None])[0] * self.noise / self._spreads
        return all(
            np.mean(each**2) < 1e-8 or each[1:] @ each[:-1] < 3 * each @ each / np.sqrt(len(each)) < np.sqrt(len(each))
            for each in (column[is_read] for column, is_read in zip(errors.T, self.is_read.T, strict=True))
        )

    def _smallest_felt_change(self, index: int) -> float:
        """The unit of a parameter whose first guess is 0: a power of ten that moves an output by 1% of its spread."""
        sizes = np.concatenate([[0], 10.0 ** np.arange(-15, 13)])
        errors = self.errors(self.guess + np.outer(sizes, np.arange(len(self.guess)) == index))
        is_felt = ~(np.abs(errors[1:] - errors[0]).max((1, 2)) < 0.01)
        return float(sizes[1:][is_felt.argmax()]) if is_felt.any() and np.isfinite(errors[0]).all() else 1.0
