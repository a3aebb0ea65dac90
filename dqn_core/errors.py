"""The errors that dqnflow explains to its users. Anything else that escapes is a bug."""

import difflib
from collections.abc import Iterable


class DqnflowError(Exception):
    """Base of every error whose message is written for the user."""


class InputError(DqnflowError, ValueError):
    """A spec, name, option or file is refused. Nothing was changed. The CLI exits with 2."""


class FormatError(InputError):
    """Stored data has a newer format than this release reads."""


class CardTaken(InputError):
    """The GPU that was asked for works, but other processes hold it or its memory."""


class RunError(DqnflowError):
    """A run failed. Its last checkpoint stands. The CLI exits with 1."""


class SimulatorError(RunError):
    """The simulator raised, or returned something that its spaces rule out."""


class DivergedError(RunError):
    """The loss or the weights are no longer finite."""


class StorageError(RunError):
    """A file could not be written."""


class CorruptError(RunError):
    """A stored file is missing, cut short, or fails its checksum."""


class Stopped(Exception):
    """Unwinds the stage in progress when a stop was requested. The stage runs again on resume."""


def failing_stage(error: BaseException, name: str) -> BaseException:
    """Return the error, marked with the name of the stage that raised it, which `status` shows."""
    vars(error)["stage"] = name
    return error


def require_finite(finite: bool) -> None:
    if not finite:
        raise DivergedError(
            "Training diverged: the loss or the weights turned NaN or infinite. Resume with a lower "
            "optimizer.lr, or start again with optimizer.max_grad_norm set, or with smaller rewards."
        )


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence to append to an "unknown name" message: the closest option, or a short list of all."""
    by_lower = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f" Did you mean '{by_lower[close[0]]}'?"
    if 0 < len(by_lower) <= 24:
        return f" Choose from: {', '.join(sorted(by_lower.values()))}."
    return ""
