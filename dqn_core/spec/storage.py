"""The `storage` and `tracking` sections of a spec, which say where a run is copied to."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from dqn_core.spec.section import Section, refuse_escapes
from dqn_core.spec.traits import CHANGEABLE


class TrackingSpec(Section):
    experiment: Annotated[str, Field(min_length=1)] = "dqnflow"
    """The MLflow experiment."""
    log_model: Annotated[bool, CHANGEABLE] = True
    """When the run finishes, log the best policy as an MLflow model."""


class StorageSpec(Section):
    mirror: str | None = None
    """An fsspec URL or a folder to which checkpoints are copied, so that another machine can resume."""
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 60.0
    """How long after a machine's last sign of life in the mirror another may take the run over."""
    interval_seconds: Annotated[float, Field(ge=0)] | None = None
    """The least time between uploads; the last checkpoint always goes. By default 0, or 600 on Colab's Drive."""
    sync_seconds: Annotated[float, Field(ge=0)] | None = None
    """For a folder that a program syncs: how late its files may arrive. By default 0, or 1800 on Colab's Drive."""

    def pace(self) -> tuple[float, float]:
        """Return `interval_seconds` and `sync_seconds`, with their defaults filled in."""
        interval, sync = (600.0, 1800.0) if (self.mirror or "").startswith("/content/drive/") else (0.0, 0.0)
        return (
            interval if self.interval_seconds is None else self.interval_seconds,
            sync if self.sync_seconds is None else self.sync_seconds,
        )

    _check_path = field_validator("mirror")(refuse_escapes)

    @field_validator("mirror")
    @classmethod
    def check_mirror(cls, url: str | None) -> Any:
        """Refuse a URL that is malformed or holds a secret: a spec is stored with policies and in MLflow."""
        if url is None:
            return None
        protocol, is_url, rest = url.strip().partition("://")
        if not protocol or (is_url and not rest.strip("/")):
            raise ValueError("must be a folder or a URL, such as s3://bucket/runs")
        if is_url and "::" in protocol:
            raise ValueError("cannot be a chained URL: a cache would hide what other machines write")
        authority, user = rest.partition("/")[0], rest.rpartition("@")[0]
        if "?" in rest or ":" in user.partition("/")[0] or ("@" in authority and protocol.startswith(("s3", "http"))):
            raise ValueError(
                "cannot hold credentials or a query, since specs are stored and logged. Put them in the "
                "environment, such as AWS_SECRET_ACCESS_KEY, or in fsspec's configuration"
            )
        return url.strip()
