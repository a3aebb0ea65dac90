"""What a function of the API returns: its command's JSON, with the command's text and plots."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

from dqn_core.text.html_page import html_image

MAX_IMAGES = 8


class Report(dict[str, Any]):
    """What a command prints with `--json`. Printed, it is the command's text, and a notebook adds its plots."""

    def __init__(
        self, data: Mapping[str, Any], text: str, images: Sequence[bytes] | Callable[[], Sequence[bytes]] = ()
    ) -> None:
        """`images` are PNGs or GIFs, or a function that makes them when they are to be shown."""
        super().__init__(json.loads(json.dumps(data)))
        self._text, self._images = text, images

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        images = self._images() if callable(self._images) else self._images
        return "\n".join([f"<pre>{escape(self._text)}</pre>", *(html_image(image, "A plot") for image in images)])


def read_images(paths: Iterable[Path]) -> list[bytes]:
    """The first few of these files that exist. A report keeps them, since the next call may write over them."""
    images: list[bytes] = []
    for path in paths:
        with suppress(OSError):
            images += [path.read_bytes()] if len(images) < MAX_IMAGES else []
    return images
