"""A PID loop, once the spec's names in it have been looked up."""

from typing import NamedTuple


class Loop(NamedTuple):
    """A PID that adds `kp · error + ki · integral + kd · derivative` to `input`, so that `signal` follows."""

    input: str
    signal: str
    reference: float | str
    kp: float = 0.0
    ki: float = 0.0
    kd: float = 0.0
    tf: float = 0.0
    """The time constant of the derivative's filter."""

    @property
    def has_gains(self) -> bool:
        return bool(self.kp or self.ki or self.kd)

    @property
    def terms(self) -> list[str]:
        """The names of the error, the integral and the derivative, as they end an observation."""
        return [f"{self.input}_{self.signal}_{term}" for term in "pid"]
