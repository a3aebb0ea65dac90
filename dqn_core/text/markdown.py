"""Writing Markdown in which a user's text stays text."""

import re
from collections.abc import Iterable, Sequence

from dqn_core.text.safe_text import printable

# Entities, since MLflow's dialect takes a backslash before only some of these.
_MARKUP = re.compile(r"[\\`*\[\]|&~$]|<(?![ =])|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|^[#>+-]")


def as_markdown(text: str) -> str:
    """One line of Markdown that reads as `text`."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", printable(text))


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """A table whose cells are Markdown already."""
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
