"""What an export says of the tests that its policy has been through."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dqn_core.runs.documents import Json


class TrialEpisode(NamedTuple):
    """What a controller read in one closed-loop episode."""

    title: str
    inputs: np.ndarray
    """Where the actuators stood at the start."""
    measured: np.ndarray
    """The readings, shaped (samples, signals)."""


class Release(NamedTuple):
    caution: str | None = None
    """A warning at the top of each file, such as that the policy failed its gate."""
    verdict: Sequence[str] = ()
    """What the trials and gates found, as lines. An indented line is a row of a table, and any other a paragraph."""
    episode: TrialEpisode | None = None
    """The episode that the C code's test program replays."""

    @property
    def notes(self) -> Json:
        """The entries with which an export's description begins."""
        return {key: value for key, value in {"caution": self.caution, "verdict": list(self.verdict)}.items() if value}
