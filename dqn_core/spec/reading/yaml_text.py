"""Reading YAML as people save it. It yields plain data and line numbers, and never builds an object."""

import itertools
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dqn_core.errors import InputError
from dqn_core.spec.section import BACKSLASH_CAUSE, COMMA_HINT, parse_number

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 20_000  # after aliases are expanded

KeyPath = tuple[str | int, ...]

_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_SPLIT_NUMBER = re.compile(r"[-+]?\d+,0\d+")
_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    ".inf": math.inf,
    "+.inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}


class _Loader(yaml.SafeLoader):
    # U+0080 to U+009F are let through: a comment in an Asian code page decodes to some of them, and does no harm.
    NON_PRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff\ufffe\uffff]")  # type: ignore[misc]


@dataclass
class Document:
    data: Any = None
    places: dict[KeyPath, str] = field(default_factory=dict)
    """Where each key was written, such as `spec.yaml, line 3`."""


def read_yaml(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a spec.")
    try:
        text = _decoded(raw)
    except UnicodeError:
        raise InputError(f"{path} is not a text file, or is cut short. Save it as UTF-8.") from None
    return parse_yaml(text, str(path))


def _decoded(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeError:
        import ftfy  # only now, since every command would wait for it

        return ftfy.guess_bytes(raw)[0]


def parse_yaml(text: str, source: str) -> Document:
    # Text copied from a web page brings no-break spaces, which would silently become part of a key.
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    try:
        _check_events(text, source)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = " ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in cause:
            cause = "found a tab. YAML is laid out with spaces only"
        elif "escape" in cause:
            cause = BACKSLASH_CAUSE
        raise InputError(f"{source}, line {line}: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{source}, line {line}: found a control character. Is this a text file? Save it as UTF-8."
        ) from None
    return _DocumentBuilder(source).document(root)


def _check_events(text: str, source: str) -> None:
    """Refuse tags and huge shapes while the text is still a flat stream of events."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        place = f"{source}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if (tag := getattr(event, "tag", None)) and tag not in _STANDARD_TAGS:
            raise InputError(f"{place}: the tag '{tag}' is not allowed. A spec holds plain values only.")
        _check_size(depth, count // 3, place)


def _check_size(depth: int, values: int, place: str) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{place}: nested deeper than {MAX_DEPTH} levels, the limit for a spec.")
    if values > MAX_VALUES:
        raise InputError(f"{place}: more than {MAX_VALUES:,} values, aliases expanded, the limit for a spec.")


def _is_plain(node: yaml.Node) -> bool:
    """Whether `node` is a single value without quotes."""
    return isinstance(node, yaml.ScalarNode) and not node.style


class _DocumentBuilder:
    def __init__(self, source: str) -> None:
        self._source = source
        self._places: dict[KeyPath, str] = {}
        self._values = self._characters = 0

    def document(self, root: yaml.Node | None) -> Document:
        return Document(root and self._build(root, (), 0), self._places)

    def _place(self, node: yaml.Node) -> str:
        return f"{self._source}, line {node.start_mark.line + 1}"

    def _build(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self._values += 1
        _check_size(depth, self._values, self._place(node))
        if isinstance(node, yaml.SequenceNode):
            self._refuse_split_numbers(node.value)
            return [self._build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        text = self._text(node)
        if not _is_plain(node):
            return text
        number = parse_number(text)
        return _WORDS.get(text.lower(), text) if number is None else number

    def _text(self, node: yaml.Node) -> str:
        """The text of a key or a value, which counts towards the spec's size each time that an alias repeats it."""
        text: str = node.value
        self._characters += len(text)
        if self._characters > MAX_BYTES:
            raise InputError(
                f"{self._place(node)}: larger than {MAX_BYTES >> 20} MiB, aliases expanded, the limit for a spec."
            )
        return text

    def _refuse_split_numbers(self, items: list[yaml.Node]) -> None:
        """Refuse `1,024` and `0,001` in a list, where YAML would read each as two numbers."""
        for before, item in itertools.pairwise(items):
            adjacent = _is_plain(before) and _is_plain(item) and item.start_mark.index == before.end_mark.index + 1
            if adjacent and _SPLIT_NUMBER.fullmatch(text := f"{before.value},{item.value}"):
                raise InputError(f"{self._place(item)}: '{text}' would be two numbers.{COMMA_HINT}")

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            place = self._place(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a plain word.")
            key = self._text(key_node)
            if _is_plain(key_node) and parse_number(key) is not None:
                if node.flow_style and own and value_node.value == "":
                    # `{steps: 100,000}` reads as two keys, the second without a value.
                    raise InputError(f"{place}: the comma before '{key}' splits a number in two.{COMMA_HINT}")
                raise InputError(f"{place}: a key must be text, but {key} is a number. Put it in quotes.")
            if key in own:
                raise InputError(f"{place}: duplicate key '{key}'; it is also at {self._places[*path, key]}.")
            if key == "<<":
                sources = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for source in reversed(sources):
                    if not isinstance(value := self._build(source, path, depth + 1), dict):
                        raise InputError(f"{place}: '<<' merges mappings only.")
                    merged |= value
            else:
                self._places[*path, key] = place
                own[key] = self._build(value_node, (*path, key), depth + 1)
        return merged | own
