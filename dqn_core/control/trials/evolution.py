"""CMA-ES (Hansen 2016, "The CMA Evolution Strategy: A Tutorial"), with the rank-μ update and step-size control.

It needs only the order of each generation's candidates, so each generation may be judged on fresh episodes.
"""

import math

import numpy as np


class EvolutionStrategy:
    def __init__(self, mean: np.ndarray, sigma: float, population: int, rng: np.random.Generator) -> None:
        self.mean, self._sigma, self._rng = mean, sigma, rng
        size = len(mean)
        self._covariance, self._path = np.eye(size), np.zeros(size)
        self._draws = self._steps = np.zeros((population, size))
        weights = math.log((population + 1) / 2) - np.log(np.arange(1, population // 2 + 1))
        self._weights = weights / weights.sum()
        self._effective = effective = 1 / float(np.square(self._weights).sum())
        self._path_rate = (effective + 2) / (size + effective + 5)
        self._covariance_rate = min(0.5, 2 * effective / ((size + 2) ** 2 + effective))

    def ask(self) -> np.ndarray:
        """The next generation, with a candidate in each row."""
        values, vectors = np.linalg.eigh(self._covariance)
        self._draws = self._rng.standard_normal(self._draws.shape)
        self._steps = self._draws @ (vectors * np.sqrt(values.clip(0))) @ vectors.T
        return np.asarray(self.mean + self._sigma * self._steps)

    def tell(self, order: np.ndarray) -> None:
        """Move towards the better half. `order` lists the rows of the last generation, best first."""
        weights, rate = self._weights, self._path_rate
        draws, steps = (rows[order[: len(weights)]] for rows in (self._draws, self._steps))
        self.mean = self.mean + self._sigma * weights @ steps
        self._covariance += self._covariance_rate * ((steps.T * weights) @ steps - self._covariance)
        self._path = (1 - rate) * self._path + math.sqrt(rate * (2 - rate) * self._effective) * weights @ draws
        self._sigma *= math.exp(rate / (1 + rate) * (np.linalg.norm(self._path) / math.sqrt(len(self.mean)) - 1))
