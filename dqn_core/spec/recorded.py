"""How a spec names recorded transitions."""

from typing import Annotated, Literal

from pydantic import Field

from dqn_core.spec.section import Section

ColumnNames = dict[str, str | list[str] | None]
DecimalMark = Literal[".", ","]


class ImportData(Section):
    file: Annotated[str, Field(min_length=1)]
    """A `.csv`, `.tsv`, `.txt`, `.xlsx`, `.npz`, `.mat` or `.h5` file, `minari:DATASET_ID`, or the name of a run."""
    columns: ColumnNames = Field(default_factory=dict)
    """Which column or columns hold `observation`, `action`, `reward`, `episode`, a plant's signal, and so on."""
    decimal: DecimalMark | None = None
    """A CSV's decimal mark. Unset, its numbers show it."""
