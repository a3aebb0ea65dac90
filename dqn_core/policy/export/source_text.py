"""What the exports as source code share: their templates, comments that hold users' text, and their description."""

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from dqn_core.networks.tensors import weights_of
from dqn_core.policy.export.c_layout import layout
from dqn_core.policy.export.instructions import controller_notes
from dqn_core.policy.export.program import describe
from dqn_core.policy.export.release import Release
from dqn_core.policy.file import weights_sha256
from dqn_core.policy.network_law import bare_plant
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import Json
from dqn_core.text.safe_text import printable

BANNER = "A trained policy, written by `dqnflow export`."

_WIDTH = 117


def render(template: str, names: dict[str, Any]) -> bytes:
    return _TEMPLATES.get_template(template).render(names).encode()


def common_names(policy: Policy, release: Release) -> dict[str, Any]:
    """What every template may use: the sizes and meanings of the arrays, and the text that heads a file."""
    return layout(policy) | {
        "banner": BANNER,
        "sha256": weights_sha256(weights_of(policy.network)),
        "caution": release.caution,
        "verdict": release.verdict,
        "instructions": controller_notes(policy.spec),
        "wrapped": bool(policy.spec.env.wrappers),
        "logged": len(policy.spaces.logged or ()),
        "plant": bare_plant(policy.spec.env),
    }


def describe_source(policy: Policy, release: Release, names: dict[str, Any], form: str, mask_form: str) -> Json:
    """The description of an export that takes a `form` of numbers, and a mask if the policy needs one."""
    mask = {"mask": f"{mask_form}[{names['mask_size']}]"} if policy.spaces.masked else {}
    found = release.notes | describe(policy, policy.spaces.observation, form, mask)
    measured = {"measured_names": names["plant"].measured} if names["plant"] else {}
    return found | {"instructions": names["instructions"]} | measured


def _c_comment(text: str) -> str:
    """Text for one line of a C comment, with backslashes that break up comment marks, trigraphs and control codes."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", printable(text))


def _c_string(text: str) -> str:
    """Text as a C string literal, in which all but the plainest characters are octal escapes."""
    escaped = re.sub(rb"[^\w .,:-]", lambda found: b"\\%03o" % found[0][0], printable(text).encode())
    return f'"{escaped.decode()}"'


def _block(lines: Iterable[str], mark: str) -> str:
    """Lines as a comment. An indented one is kept, any other is wrapped, and an empty line ends each paragraph."""
    found = list[str]()
    for line in lines:
        text = _c_comment(line) if "*" in mark else printable(line)
        if line.startswith(" "):
            found.append(text)
        else:
            found += [""] * bool(found) + textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"{mark} {line}".rstrip() for line in found)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"comment": _c_comment, "string_literal": _c_string, "block": _block, "printable": printable}
