"""The units that a log states for its columns: finding them, and telling whether two spellings are one unit."""

import re
import unicodedata
from collections import Counter

_SPELLINGS = {
    "s": "sec second sek sekunde",
    "ms": "msec millisecond milli",
    "us": "μs usec μsec microsecond micro",
    "ns": "nsec nanosecond",
    "min": "mins minute",
    "h": "hr hrs hour",
    "d": "day",
    "rad": "rads radian",
    "deg": "° degree",
    "rev": "r revs revolution turn",
    "rev/min": "rpm",
    "rev/s": "rps",
    "1/s": "hz hertz",
    "V": "v volt vdc",
    "mV": "mv millivolt",
    "kV": "kv kilovolt",
    "A": "a amp ampere ampère",
    "mA": "ma milliamp milliampere",
    "W": "w watt",
    "kW": "kw kilowatt",
    "J": "joule",
    "ohm": "ω ohm",
    "N": "newton",
    "N*m": "newtonmeter newtonmetre",
    "m": "meter metre",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "km": "kilometer kilometre",
    "km/h": "kph kmh",
    "g": "gram",
    "kg": "kilogram",
    "L": "l liter litre",
    "L/min": "lpm",
    "Pa": "pa pascal",
    "kPa": "kpa kilopascal",
    "degC": "degc c celsius centigrade",
    "degF": "degf f fahrenheit",
    "K": "degk kelvin",
    "%": "percent pct",
    **{name: name for name in ("bar", "mbar", "psi", "ft", "inch", "mph", "gpm", "mol", "ppm", "count", "tick")},
    "krev/min": "krpm",
}
_BY_WORD = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
_SYMBOLS = {*_SPELLINGS, "krev"}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_REMARKS = re.compile(
    r"[-–—?1]*|n/?a|none|units?:?|actual|measured|meas|filtered|estimated|true|mean|avg|average|set ?point|ref|"
    r"reference|command|cmd|input|output|in|out|pv|sp|op",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"[/()]|([^\W\d_]+|[%°])(?:\s*(?:\^|\*\*)?\s*[({]?(-?\d{1,2})(?![\d.])[)}]?)?|\d[\d.]*")
_LETTER = re.compile(r"\w+ ?/ ?([KVAWN])|(?i:.*temp(?:erature)?)[\s_]([CFK])")  # `T/K`, `oil_temp_F`

BRACKETED = re.compile(r"\s*[\[({\uff08\uff3b](?![\d_,]+[\])])((?:[^\[\]()]|\([^\[\]()]*\))*)[\])}\uff09\uff3d]$")
"""A unit after a name, as in `speed [rpm]`. An index, as in `obs[2]`, is none."""


def is_remark(text: str) -> bool:
    """Whether text that stands where a unit could, such as `-` or `measured`, states none."""
    return bool(_REMARKS.fullmatch(text.strip()))


def is_unit(text: str) -> bool:
    """Whether the text is made of units that are known here."""
    powers = _powers(text)
    return bool(powers) and powers.keys() <= _SYMBOLS


def is_same_unit(left: str, right: str) -> bool:
    """Whether two spellings are one unit. Unknown units are the same if only their letter case differs."""
    # As a rate of turning, 1/min is how German and ISO documents write rpm.
    first, second = ({"rev": 1, **p} if p == {"min": -1} else p for p in (_powers(left), _powers(right)))
    return first == second


def seconds_in(unit: str) -> float | None:
    """The length of a unit of time, or None for any other unit."""
    return next((seconds for name, seconds in _SECONDS.items() if _powers(unit) == {name: 1}), None)


def unit_in_name(name: str) -> str | None:
    """The unit that a column's name ends in: `speed [rpm]`, `speed (rpm)`, `speed_rpm` or `speed / rpm`."""
    if match := BRACKETED.search(name):
        return None if is_remark(match[1]) else match[1].strip()
    if match := _LETTER.fullmatch(name):
        return match[1] or match[2]
    # One letter may be a label, as in `pump_A`, and a time may be half of a rate, as in `speed_rad_sec`.
    *before, last = re.split(r"[\s_/]+", name)
    if before and len(last) > 1 and is_unit(last) and (not seconds_in(last) or before[-1].lower() in ("t", "time")):
        return None if last.lower() in ("count", "counts") else last
    return None


def _powers(text: str) -> dict[str, int]:
    """The power of each symbol in a unit: `rad/sec` and `rad·s⁻¹` are both {rad: 1, s: -1}."""
    text = unicodedata.normalize("NFKC", text[:80].replace("º", "°")).replace("−", "-")
    text = re.sub(r"(?i)(?:°|\bdeg(?:rees?)?)[\s_.]*(c|f|k)(?:elsius|ahrenheit|elvin)?\b", r"deg\1", text)
    text = re.sub(r"\bNm\b", "N*m", re.sub(r"(?i)[\s_]per[\s_]", "/", text)).replace("U/min", "rpm")
    powers: Counter[str] = Counter()
    groups, sign = [1], 1
    for token in _TOKEN.finditer(text):
        if token[0] == "/":
            sign = -1  # until the group ends: W/m²K is watts per square metre and kelvin
        elif token[0] == "(":
            groups.append(groups[-1] * sign)
            sign = 1
        elif token[0] == ")":
            groups = groups[:-1] or [1]
        elif token[0] != "1":
            power, unit = groups[-1] * sign * int(token[2] or 1), _symbol(token[1] or token[0])
            for name, own in (_powers(unit) if "/" in unit or "*" in unit else {unit: 1}).items():
                powers[name] += power * own
    return {name: power for name, power in powers.items() if power}


def _symbol(word: str) -> str:
    if word in _SYMBOLS:
        return word
    lower = word.lower()
    if word[0] == "M" and lower[1:] in ("v", "a", "w", "j", "pa", "hz"):  # mega, which only its case tells from milli
        return word[0] + lower[1:]
    singular = lower.removesuffix("s") if len(lower) > 3 else lower
    return lower if lower in _SYMBOLS else _BY_WORD.get(lower) or _BY_WORD.get(singular) or lower.replace("μ", "u")
