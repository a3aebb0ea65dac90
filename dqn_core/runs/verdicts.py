"""What the stages that ship a policy have decided."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Verdict:
    """One decision of an `export` or `register` stage: it shipped a policy, or it was skipped."""

    stage: str
    step: int
    phase_number: int
    weights_sha256: str | None
    """The policy that was judged. None if the run did not get as far as testing one."""
    terms: str | None
    """A digest of the gates, and of the methods of the stages that check the policy. None if there are neither."""
    files: dict[str, str] = field(default_factory=dict)
    """The data files that those stages read."""
    refusal: str | None = None
    """Why the stage was skipped."""
    file: str | None = None
    """What `export` wrote, relative to the run's artifacts."""
    uri: str | None = None
    """The alias that `register` set."""
    version: int | None = None
    written: list[str] = field(default_factory=list)
    """All that `export` wrote, `file` included. Releases before format 4 noted `file` alone."""
