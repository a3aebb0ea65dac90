"""The `init` section of a spec, and the `with` of an `import_data` stage."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from dqn_core.spec.section import Section, refuse_escapes
from dqn_core.spec.traits import PER_PHASE

ColumnNames = dict[str, str | list[str] | None]
DecimalMark = Literal[".", ","]


class ImportData(Section):
    file: Annotated[str, Field(min_length=1)]
    """A `.csv`, `.tsv`, `.txt`, `.xlsx`, `.npz`, `.mat` or `.h5` file, `minari:DATASET_ID`, or the name of a run."""
    columns: ColumnNames = Field(default_factory=dict)
    """Which column or columns hold `observation`, `action`, `reward`, `episode`, a plant's signal, and so on."""
    decimal: DecimalMark | None = None
    """A CSV's decimal mark. Unset, it is inferred from the file's numbers."""


class InitSpec(Section):
    weights: str | None = None
    """Start from these weights: a run's name (its best policy), `NAME:last`, or a `.safetensors` file."""
    replay: str | None = None
    """Start with these transitions in replay: a run's name, a `.csv`, `.tsv`, `.txt`, `.xlsx`, `.npz`, `.mat` or
    `.h5` file, or `minari:DATASET_ID`. They count towards prefill."""
    columns: ColumnNames = Field(default_factory=dict)
    """Which columns of `init.replay` hold `observation`, `action`, `reward`, `episode`, a plant's signal, and so on."""
    decimal: DecimalMark | None = None
    """A CSV's decimal mark. Unset, it is inferred from the file's numbers."""
    offline: Annotated[bool, PER_PHASE] = False
    """Learn from recorded transitions alone. Steps then only count updates, and `env` is only evaluated on."""
    action_space: dict[str, Any] | None = None
    """The declared action space of a file when there is no `env`. Unset, the data's own range."""

    _check_paths = field_validator("weights", "replay")(refuse_escapes)

    @property
    def data(self) -> ImportData | None:
        return ImportData(file=self.replay, columns=self.columns, decimal=self.decimal) if self.replay else None
