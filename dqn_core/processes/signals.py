"""The signals that ask a run to stop at a checkpoint."""

import signal

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
)
"""SIGHUP comes from a closed terminal, and the last two are how schedulers warn of a time limit."""


def ignore_signals() -> None:
    """Have a child process ignore the stop signals.

    Terminals and schedulers signal every process of a job at once, and the parent needs its children while it winds
    down. Unlike `SIG_IGN`, a handler is not inherited by a simulator's programs.
    """
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
