"""Pickling a stage's work, with the user's modules as the run has pinned them, and what a script has defined."""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dqn_core.own_code.pins import PINS, Handover
from dqn_core.own_code.references import OBJECT
from dqn_core.own_code.values import SCRIPT, Pickler, require_importable


def _unpack(handover: Handover, packed: bytes, *arguments: Any) -> Any:
    handover.adopt()
    definitions, work = pickle.loads(packed)
    vars(sys.modules[SCRIPT]).update(definitions)
    return work(*arguments)


def pack(work: Callable[..., Any], references: Sequence[str]) -> bytes:
    """Pickle `work`, or raise if another process could not find one of the `module:name` in `references`."""
    definitions = {}
    for module, _, name in (reference.partition(":") for reference in references):
        if module == SCRIPT:
            definitions[name] = getattr(sys.modules[module], name)
        elif module != OBJECT:
            require_importable(module)
    Pickler(file := io.BytesIO()).dump((definitions, work))
    return pickle.dumps(partial(_unpack, PINS.handover(references), file.getvalue()))
