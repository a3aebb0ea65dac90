"""Feeding the network's running statistics from replay, which holds played and imported steps alike."""

import numpy as np

from dqn_core.networks.preprocess import Preprocess
from dqn_core.replay import ReplayLog

_BLOCK_BYTES = 1 << 20


class Normalizer:
    def __init__(self, preprocess: Preprocess, log: ReplayLog) -> None:
        self._rows = 0
        """How many rows of each stream have been counted."""
        self._statistics, self._log = preprocess.statistics, log

    def catch_up(self) -> None:
        """Count the new rows. Call it between rounds: within one, a batch must not depend on when it is loaded."""
        log = self._log
        if not self._statistics:
            return
        first = max(self._rows * log.streams, log.window.start)
        for name, statistics in self._statistics.items():
            block = max(1, _BLOCK_BYTES // log.columns[name].layout.field.nbytes)
            for start in range(first, log.window.stop, block):
                rows, streams = np.divmod(np.arange(start, min(start + block, log.window.stop)), log.streams)
                statistics.add(log.columns[name].read(streams, rows))
        self._rows = log.rows

    def state(self) -> int:
        return self._rows

    def load_state(self, rows: int) -> None:
        self._rows = rows
