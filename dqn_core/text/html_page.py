"""A report as one HTML page, which loads nothing and runs nothing. Users' text stays text in it."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 14px/1.4 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 880px; margin: 1em auto;
  padding: 0 1em; overflow-wrap: break-word; print-color-adjust: exact }
h1 { font-size: 1.35em; margin: 0 0 0.5em }
h2 { font-size: 1.1em; margin: 1.6em 0 0.4em; break-after: avoid }
.table { overflow-x: auto; margin: 0.6em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { padding: 0.25em 0.5em; text-align: right; vertical-align: top; border-bottom: 1px solid #ddd }
th:first-child, td:first-child, .words th, .words td { text-align: left }
.words td, small { white-space: pre-line }
td.passed, td.failed, td.limit { white-space: nowrap }
small { display: block; font-size: 0.78em; font-weight: normal; color: #555 }
img { display: block; max-width: 100%; margin: 0.6em auto }
.note { color: #555; font-size: 0.9em; margin: 0.4em 0 }
.verdict { margin: 0.4em 0; padding: 0.5em 0.8em; border-left: 6px solid #888; background: #f1f1f1 }
.verdict b { font-size: 1.25em; margin-right: 0.4em }
.verdict.passed { border-color: #17692f; background: #e4f4e8 }
.verdict.failed { border-color: #b3261e; background: #fbe7e5 }
td.passed, .passed b { color: #17692f }
td.failed, .failed b { color: #b3261e; font-weight: bold }
@page { margin: 15mm }
@media print {
  body { font-size: 9.5pt; max-width: none; margin: 0; padding: 0 }
  tr, img { break-inside: avoid }
  .table { overflow: visible }
  th, td { overflow-wrap: anywhere; min-width: 5em }
  img { max-height: 230mm }
}
"""


class Cell(NamedTuple):
    """A table's cell with a line of small print, and a class of the page's style."""

    text: str
    note: str = ""
    style: str = ""


def html_page(title: str, body: Iterable[str]) -> Iterator[bytes]:
    """Yield the page piece by piece. `body` is HTML, and only one of its parts is in memory at a time."""
    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>",
    )
    return (f"{part}\n".encode(errors="replace") for parts in (head, body, ["</html>"]) for part in parts)


def html_table(rows: Sequence[Sequence[str | Cell]], *, words: bool = False) -> str:
    """A table whose first row is its header. Its cells are aligned as numbers are, unless they hold `words`."""

    def cell(tag: str, given: str | Cell) -> str:
        text, note, style = given if isinstance(given, Cell) else Cell(given)
        opening = f'{tag} class="{escape(style)}"' if style else tag
        return f"<{opening}>{escape(text)}{note and f'<small>{escape(note)}</small>'}</{tag}>"

    header, *body = (f"<tr>{''.join(cell('td' if n else 'th', c) for c in row)}</tr>" for n, row in enumerate(rows))
    opening = f'<div class="table{" words" * words}"><table>'
    return "\n".join([opening, f"<thead>{header}</thead>", *body, "</table></div>"])


def html_image(image: bytes, description: str) -> str:
    """A PNG or a GIF, held in the page itself."""
    kind = "gif" if image.startswith(b"GIF") else "png"
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{base64.b64encode(image).decode()}">'
