"""A report as one HTML page, which loads nothing and runs nothing. Users' text stays text in it."""

import base64
from collections.abc import Iterable, Iterator
from html import escape

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin-top: 2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 0.3em 0.7em; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
img { max-width: 100%; margin-top: 1em }
"""


def html_page(title: str, body: Iterable[str]) -> Iterator[bytes]:
    """Yield the page piece by piece. `body` is HTML, and only one of its parts is in memory at a time."""
    head = (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>",
    )
    return (f"{part}\n".encode(errors="replace") for parts in (head, body, ["</html>"]) for part in parts)


def html_table(rows: list[list[str]]) -> str:
    """A table whose first row is its header."""

    def line(tag: str, row: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"

    return "\n".join(["<table>", line("th", rows[0]), *(line("td", row) for row in rows[1:]), "</table>"])


def html_image(png: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
