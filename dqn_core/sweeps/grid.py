"""From a grid and a list of variants to the settings and the name of each run."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from dqn_core.errors import InputError
from dqn_core.own_code.references import is_object
from dqn_core.runs.documents import Json
from dqn_core.spec.reading.yaml_text import parse_yaml

MAX_RUNS = 1000
MAX_NAME = 48
_MAX_SUFFIX = 48


def split_assignments(assignments: Iterable[str], option: str, form: str) -> dict[str, str]:
    """Split the `KEY=TEXT` strings of an option that names each key once. `form` is shown for a malformed one."""
    texts: dict[str, str] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise InputError(f"{option} takes {form}, but got '{assignment}'.")
        if key in texts:
            raise InputError(f"{option} names {key} twice. Give all its values at once, as in {key}=A,B.")
        texts[key] = text
    return texts


def parse_grid(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Read `KEY=A,B,C` strings as YAML lists. The brackets around the list are optional."""
    grid: dict[str, list[Any]] = {}
    for key, text in split_assignments(assignments, "--grid", "KEY=A,B,..., such as seed=0,1,2").items():
        values = parse_yaml(f"[{text}]", f"--grid {key}").data
        if not isinstance(values, list):
            raise InputError(f"--grid {key}: '{text}' is not a list of values.")
        grid[key] = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return grid


def parse_variants(texts: Iterable[str]) -> list[Json]:
    variants = []
    for text in texts:
        if not isinstance(variant := parse_yaml(text, "--variant").data, dict):
            raise InputError(f"--variant takes a mapping, such as '{{agent.double: true, seed: 1}}', but got '{text}'.")
        variants.append(variant)
    return variants


def combinations(grid: Mapping[str, Sequence[Any]], variants: Sequence[Mapping[str, Any]]) -> list[Json]:
    """The settings of each run: each variant with each point of the grid. The last key changes fastest."""
    if not grid and not variants:
        raise InputError("A sweep needs a grid or variants, such as --grid seed=0,1,2.")
    for key, values in grid.items():
        if not values:
            raise InputError(f"The grid has no values for {key}.")
        if any(key in variant for variant in variants):
            raise InputError(f"{key} is both in the grid and in a variant. Leave it out of one.")
    if (count := math.prod(map(len, grid.values())) * max(1, len(variants))) > MAX_RUNS:
        raise InputError(f"This sweep has {count:,} runs, more than the limit of {MAX_RUNS:,}. Split it up.")
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [{**variant, **point} for variant in variants or [{}] for point in points]


def canonical(value: object) -> str:
    """Write settings as JSON that is the same for equal ones, in whatever order their keys were given."""
    try:
        return json.dumps(value, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"A sweep holds plain values only: {error}.") from None


def digest(value: object) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()[:6]


def describe(values: Mapping[str, Any]) -> str:
    shown = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())
    return " ".join(shown)


def run_name(sweep: str, values: Mapping[str, Any], taken: Container[str]) -> str:
    """Name a run, as in `games-Pong-v5-seed=0`. `taken` is in lower case, since some drives ignore case."""
    parts = []
    for key, value in values.items():
        is_name = key in ("env.id", "env.make") or is_object(value)
        text = re.split("[/:]", str(value))[-1] if is_name else describe({key.rpartition(".")[2]: value})
        parts.append(re.sub(r"[^\w.=+-]+", "_", text, flags=re.ASCII).replace("=_", "=").strip("._"))
    suffix = "-".join(parts) or "base"
    if len(suffix) > _MAX_SUFFIX or f"{sweep}-{suffix}".lower() in taken:
        suffix = f"{suffix[:_MAX_SUFFIX]}-{digest(values)}"
    return f"{sweep}-{suffix}"
