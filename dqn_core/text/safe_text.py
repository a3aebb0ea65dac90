"""Making a user's text fit to show: no codes that a terminal would obey, and no passwords."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LOGIN = re.compile(r"(?<=://)[^\s/:]*:[^\s/]*@|(?:(?<=http://)|(?<=https://))[^\s/]+@")


def printable(text: str, *, keep: str = "") -> str:
    """Spell line breaks and control characters as Python does, such as `\\n`, except those in `keep`."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def without_passwords(text: str) -> str:
    """Take `USER:PASSWORD@` out of every URL in the text, and `TOKEN@` out of a web address."""
    return _LOGIN.sub("", text)
