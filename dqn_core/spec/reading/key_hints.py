"""What to suggest for an unknown key: a near spelling, its proper section, or our name for another library's key."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_origin

from dqn_core.errors import suggest
from dqn_core.spec.kinds import KINDS, listed
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.peer_names import Counterpart, counterparts
from dqn_core.spec.reading.yaml_text import KeyPath
from dqn_core.spec.section import model_in
from dqn_core.text.safe_text import printable

_WITHOUT_PEERS = (("pipeline",), ("env", "plant"), ("env", "functions"), ("init",))
"""Sections that other libraries lack, so a word such as `model` or `policy` is not theirs there."""


def key_hint(path: KeyPath, value: Any, kind: str | None) -> str:
    """The text to append to "unknown key". `kind` is the spec's built-in algorithm, if that is known."""
    key, section = str(path[-1]), ".".join(map(str, path[:-1]))
    if "." in key and not isinstance(value, Mapping):
        outer, _, inner = printable(key).partition(".")
        return f" Only overrides have dotted keys. Here, nest them: {outer}: {{{inner}: ...}}."
    siblings = [*fields_of(annotation_at(path[:-1])), *([] if section else ["extends"])]
    near = difflib.get_close_matches(key.lower(), siblings, 1, 0.75)
    has_peers = not any(path[: len(start)] == start for start in _WITHOUT_PEERS)
    if has_peers and (counterparts(key) or not near):
        hints = dict(_peer_hints(key, value, kind, section))
        if len(hints) > 1:
            opening = " It holds another library's settings. A spec names one simulator, in env.id, and has these keys:"
            lines = (f"\n  {printable(name)}:{hint or ' No key is known for it.'}" for name, hint in hints.items())
            return opening + "".join(lines)
        if hint := "".join(hints.values()):
            return hint
    elif near:
        return _did_you_mean([*near, *_keys_named(key, kind)] if has_peers else near, "or")
    return suggest(key, siblings)


def fields_of(annotation: Any) -> dict[str, Any]:
    """The annotation of each key of a section."""
    fields = model.model_fields if (model := model_in(annotation)) else {}
    return {field.alias or name: field.annotation for name, field in fields.items()}


def annotation_at(path: KeyPath) -> Any:
    annotation: Any = Spec
    for part in path:
        if get_origin(annotation) is dict:
            annotation = annotation.__args__[1]
        elif isinstance(part, str):
            annotation = fields_of(annotation).get(part)
    return annotation


def _peer_hints(name: str, value: Any, kind: str | None, section: str) -> Iterator[tuple[str, str]]:
    """Each setting in `value`, or else `name` itself, with its hint, which is empty if nothing is known of it.

    `section` is our key for the mapping that holds `name`, if we have one.
    """
    found = counterparts(name)
    best = next((each for each in found if _holds_for(each, kind)), found[0] if found else None)
    if isinstance(value, str) and value.startswith("dict("):  # rl-zoo writes nested settings as Python
        value = dict.fromkeys(re.findall(r"\b(\w+)\s*=", re.sub(r"\([^()]*\)", "", value.removeprefix("dict("))))
    if isinstance(value, Mapping) and (best is None or best.keys in _SECTIONS):
        within = best.keys if best else ""
        inner = [pair for key, item in value.items() for pair in _peer_hints(str(key), item, kind, within)]
        if any(hint for _, hint in inner):
            yield from inner
            return
    named = _keys_named(name.lower(), kind)
    in_section = [key for key in named if key.startswith(f"{section}.")]
    if best is None or (in_section and not best.keys.startswith(f"{section}.")):
        if not in_section and section:  # such as optimizer.epsilon, for optimizer.eps
            named = [
                *difflib.get_close_matches(name.lower(), fields_of(annotation_at((*section.split("."),))), 1),
                *named,
            ]
        yield name, _did_you_mean(in_section or named, "or")
    elif section == "actor_optimizer":
        yield f"{name} of the actor", _sentences(best, value).replace("'optimizer.", "'actor_optimizer.")
    elif not best.kinds or (kind and _holds_for(best, kind)):
        yield name, _sentences(best, value)
    else:
        opening = f" With agent.kind {kind} there is no such setting." if kind else ""
        yield name, opening + "".join(f" For {listed(each.kinds.split())}:{_sentences(each, value)}" for each in found)


def _holds_for(counterpart: Counterpart, kind: str | None) -> bool:
    return not counterpart.kinds or kind in counterpart.kinds.split()


def _sentences(counterpart: Counterpart, value: Any) -> str:
    keys, note = counterpart.keys.split(), counterpart.note
    if keys == ["optimizer.lr"] and str(value).startswith("lin_"):  # rl-zoo's linear decay
        keys, note = [*keys, "optimizer.lr_scale"], "For a linear decay, the second is {end: 0, steps: STEPS}."
    return _did_you_mean(keys, "and") + (f" {note}" if note else "")


def _did_you_mean(keys: list[str], conjunction: str) -> str:
    return f" Did you mean {listed([repr(key) for key in keys], conjunction)}?" if keys else ""


def _keys_named(name: str, kind: str | None) -> list[str]:
    """The least nested of our keys that end in that name, preferring those that the algorithm reads."""
    named = [key for key in _all_keys(Spec) if f".{key}".endswith(f".{name}")]
    unread = {key for other in KINDS.values() for key in other.keys} - set(KINDS[kind].keys) if kind else set()
    named = [key for key in named if not any(f"{key}.".startswith(f"{start}.") for start in unread)] or named
    return [key for key in named if key.count(".") == min(other.count(".") for other in named)]


def _all_keys(annotation: Any) -> Iterator[str]:
    for name, inner in fields_of(annotation).items():
        yield name
        if get_origin(inner) is not dict:
            yield from (f"{name}.{key}" for key in _all_keys(inner))


_SECTIONS = {key.rpartition(".")[0] for key in _all_keys(Spec)} - {"", "env.wrappers"}
