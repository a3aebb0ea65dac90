"""What a run's results depend on beside its spec: the versions of libraries, and the user's own code."""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from dqn_core.own_code.pins import PINS
from dqn_core.own_code.reach import Reach
from dqn_core.spec.edges import texts_in
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import phase_specs

_LIBRARIES = ("dqnflow", "torch", "numpy", "gymnasium", "ale-py", "opencv-python-headless")


@contextmanager
def pinned(spec: Spec) -> Iterator[None]:
    """Hold the code that a spec reaches as it is now, for this process and for those that it starts in this block.

    A module that was edited after this process imported it is refused.
    """
    with PINS.held():
        _reach_of(spec)
        yield


def code_of(*parts: Any) -> dict[str, str]:
    """Digests of the user's code that these JSON-like parts of a spec reach, and versions of the packages they name."""
    with _holding():
        reached = Reach(texts_in(list(parts)))
    return reached.code | reached.versions


class Provenance:
    def __init__(self, spec: Spec, kernels: str = "torch") -> None:
        with _holding():
            reached = _reach_of(spec)
            for library in (*_LIBRARIES, "llvmlite") if kernels == "native" else _LIBRARIES:
                reached.add_library(library)
            for plant in filter(None, (phase.env.plant for phase in phase_specs(spec).values())):
                reached.add_library("scipy")
                for file in plant.files.values():
                    reached.add_file(file, file)
                    if file.lower().endswith(".fmu"):
                        reached.add_library("fmpy")
        self.versions = {"python": platform.python_version()} | reached.versions
        self.code = reached.code
        """The SHA-256 of each module of the user's, each value that one computes on import, each definition and
        variable in a script, and each file of a plant."""


def _holding() -> AbstractContextManager[None]:
    return nullcontext() if PINS.is_held else PINS.held()


def _reach_of(spec: Spec) -> Reach:
    data = spec.to_json()
    return Reach(texts_in([data["env"], data["network"], data["agent"], data["pipeline"]]))
