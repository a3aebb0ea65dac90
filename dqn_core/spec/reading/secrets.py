"""Keeping passwords out of specs, which are copied to MLflow, to mirrors, and into every policy file."""

import re
from collections.abc import Mapping
from typing import Any

from dqn_core.errors import InputError
from dqn_core.spec.section import leaves
from dqn_core.text.safe_text import printable

_SECRET_NAME = re.compile(
    r"(password|passwd|(api|access|secret)[-_]?key|(api|access|auth|bearer|hf)[-_]?token|client[-_]?secret)"
    r"(\.\d+)*$",  # an item of a list goes by the list's name
    re.IGNORECASE,
)
_LOGIN = re.compile(r"://[^\s/:]*:([^\s/]*)@|https?://([\w.~+=%-]{20,})@")
"""A URL's password, or a user's name that is long enough to be a token."""
_VARIABLE = re.compile(r"\$\{[\w:]+\}|\$[A-Z_]+|(\$|env:)?[A-Z]+(_[A-Z]+)+")
"""The name of an environment variable, in the place of the secret that it holds."""


def refuse_secrets(settings: Mapping[str, Any]) -> None:
    """Raise for a URL with a password, or for text under a name such as `api_key`. Call it on new input only: a
    stored spec must open whatever it holds."""
    for key, value in leaves(settings):
        if isinstance(value, str) and _holds_secret(key, value):
            raise InputError(
                f"{printable(key)} holds a secret, but a spec is copied to MLflow and into every policy file. "
                "Have your code read it from an environment variable instead."
            )


def _holds_secret(key: str, text: str) -> bool:
    found = [text] if _SECRET_NAME.search(key) else [password or token for password, token in _LOGIN.findall(text)]
    return any(secret and not _VARIABLE.fullmatch(secret) for secret in found)
