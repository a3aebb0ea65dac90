"""A user's text stays text in graphs, tables and notices."""

import html
import logging
import re

import pytest
from markdown_it import MarkdownIt

from dqn_core.text.markdown import as_markdown, markdown_table
from dqnflow import graph
from dqnflow.api.text import table
from dqnflow.display import showing_notices
from dqnflow.launch import read_spec

KEYS = ['a\nb"] --> x', "<img src=x>", "#quot; &lt;", "`a` **b** _c_", "$$x$$", "%%{init: {}}%%", "fa:fa-car", "[a](b)"]


@pytest.mark.parametrize("key", KEYS)
def test_a_key_is_one_line_of_plain_text_in_the_graph(key):
    spec = read_spec("cartpole", {"pipeline.evaluate.set": {"env.kwargs": {key: 1}}})
    plain = read_spec("cartpole", {"pipeline.evaluate.set": {"env.kwargs": {"a": 1}}})
    for draw in (graph.as_mermaid, graph.as_text):
        assert len(draw(spec).splitlines()) == len(draw(plain).splitlines())
    (label,) = re.findall(r'<br/>set env\.kwargs\.(.*)=1"\]$', graph.as_mermaid(spec), re.MULTILINE)
    assert not re.search(r"""["<>&`*$%_#]|fa:|\]\(""", re.sub(r"#\w+;", "", label))
    assert html.unescape(re.sub(r"#(?=\d)", "&#", re.sub(r"#(?=[a-z])", "&", label))) == key.replace("\n", "\\n")


@pytest.mark.parametrize("text", [*KEYS, "a | b \\| c", "# a", "~~a~~ ![a](b)", "<http://a.example>"])
def test_text_is_one_plain_cell_in_markdown(text):
    page = MarkdownIt("js-default", {"html": True}).render(markdown_table(["head"], [[as_markdown(text)]]))
    (cell,) = re.findall("<td>([^<]*)</td>", page)
    assert html.unescape(cell) == text.replace("\n", "\\n")


def test_a_table_has_one_line_for_each_row():
    assert table([("a\nb", "\x1b[2J"), ("Δp", None)]) == "a\\nb  \\x1b[2J\nΔp    -"


def test_a_notice_has_no_terminal_codes_and_no_password(capsys):
    with showing_notices():
        logging.getLogger("dqnflow").warning("[red]%s\nat %s", "\x1b]0;x\x07", "https://me:p@ss@host/api")
    assert capsys.readouterr().err == "Warning: [red]\\x1b]0;x\\x07\nat https://host/api\n"
