"""Quantities as people type them. A number without its unit, or with an ambiguous one, is refused."""

import math
import re
from collections.abc import Mapping

from humanfriendly import format_size

from cachecliff.errors import InputError

# humanfriendly's own parser reads "Gb" as "GB" and a bare number as bytes, which are the mistakes to catch.
_QUANTITY = re.compile(
    r"([-+−]?)\s*((?:[1-9]\d{0,2}(?:,\d{3})+|\d[\d_]*)(?:\.\d*)?|\.\d+)(e[-+]?\d+)?\s*(.*)", re.I | re.S
)
_LARGEST = 1e21
_PREFIXES = {"": 1.0} | {
    prefix + binary: float(base**power)
    for power, prefix in enumerate("kmgtp", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}
_BYTES = {prefix + "b": scale for prefix, scale in _PREFIXES.items()} | {"byte": 1.0, "bytes": 1.0}
_COUNTS = {"": 1, "k": 1e3, "m": 1e6}
_THOUSANDS = {"": 1, "k": 1e3}
_CURRENCY = "([$€£¥]|[A-Z]{3}|usd|eur|gbp|dollars?|euros?)$"
_COUNT_EXAMPLE, _SIZE_EXAMPLE = "30000 or 30K", "'512 GB' or '512 GiB'"
_SECONDS = {
    name: scale
    for names, scale in (
        ("ns", 1e-9),
        ("us µs μs", 1e-6),
        ("ms msec millisecond milliseconds", 1e-3),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for name in names.split()
}
# Without minutes, since a rent "per m" could as well be for a month.
_PERIODS = {name: scale for name, scale in _SECONDS.items() if scale >= 3600} | {
    name: days * 86400
    for names, days in (("mo month months", 365 / 12), ("y yr yrs year years", 365.0))
    for name in names.split()
}


def _split(value: object, example: str) -> tuple[float, str]:
    found = _QUANTITY.fullmatch(str(value).strip())
    if not found:
        raise InputError(f"{value!r} is not a quantity. Write it like {example}.")
    sign, digits, exponent, unit = found.groups()
    if sign in ("-", "−"):
        raise InputError(f"{value!r} is negative. Write it like {example}.")
    if unit.startswith(","):
        raise InputError(f"{value!r} has a decimal comma. Use a point, like {example}.")
    number = float(re.sub("[,_]", "", digits) + (exponent or ""))
    if number > _LARGEST:
        raise InputError(f"{value!r} is too large. Write it like {example}.")
    return number, re.sub(r"\bper ", "/", unit).replace(" ", "")


def _scale(value: object, unit: str, known: Mapping[str, float], example: str) -> float:
    if unit.lower() not in known:
        cause = "has a unit that is unknown or ambiguous" if unit else "has no unit"
        raise InputError(f"{value!r} {cause}. Write it like {example}.")
    return known[unit.lower()]


def _above_zero(value: object, number: float) -> float:
    if number <= 0:
        raise InputError(f"{value!r} must be above zero.")
    return number


def size_bytes(value: object) -> int:
    """GB is 10⁹ bytes and GiB is 2³⁰."""
    example = _SIZE_EXAMPLE
    number, unit = _split(value, example)
    if re.fullmatch("[KMGTP]i?b", unit):
        raise InputError(f"{value!r} is in bits. Write bytes, like {example}.")
    return round(number * _scale(value, unit, _BYTES, example)) if number or unit else 0


def bandwidth_bytes_per_s(value: object) -> float:
    """GB/s is bytes. Gb/s, Gbit/s and Gbps are bits."""
    example = "'64 GB/s' or '400 Gbit/s'"
    number, unit = _split(value, example)
    if re.fullmatch("[kmgtp]i?b/s(ec)?", unit):
        raise InputError(f"{value!r} could be bits or bytes. Write it like {example}.")
    found = re.fullmatch("(.*?)(bits?|b|B)(?:/s|/sec|/S|ps)", unit)
    if not found:
        return _scale(value, unit, {}, example)
    bits = 1 if found[2] == "B" else 8
    return _above_zero(value, number * _scale(value, found[1], _PREFIXES, example) / bits)


def duration_s(value: object) -> float:
    example = "'5 ms', '30 s' or '1 h'"
    number, unit = _split(value, example)
    return number * _scale(value, unit, _SECONDS, example) if number or unit else 0.0


def rate_per_s(value: object) -> float:
    example = "'3.8/s' or '200 requests/min'"
    number, unit = _split(value, example)
    known = {"rps": 1.0, "qps": 1.0, "rpm": 1 / 60} | {
        f"{what}/{name}": 1 / seconds
        for what in ("", "req", "request", "requests")
        for name, seconds in _SECONDS.items()
    }
    return _above_zero(value, number * _scale(value, unit, known, example))


def flop_per_s(value: object) -> float:
    example = "'989 TFLOP/s'"
    number, unit = _split(value, example)
    known = {p + name: _PREFIXES[p] for p in "gtp" for name in ("flops", "flop/s")}
    return _above_zero(value, number * _scale(value, unit, known, example))


def period_s(unit: str) -> float | None:
    """The length of the period that a rent is for, such as `h` or `month`. None if the word is no period."""
    return _PERIODS.get(unit.strip().lower())


def long_duration_s(value: object) -> float:
    example = "'3 years' or '36 months'"
    number, unit = _split(value, example)
    return _above_zero(value, number * _scale(value, unit, _PERIODS, example))


def money(value: object) -> float:
    """In whichever currency the user thinks in."""
    example = "2.50 or $28,000"
    number, unit = _split(str(value).strip("$€£¥ "), example)
    return number * _scale(value, unit, _THOUSANDS, example)


def price_per_byte(value: object) -> float:
    """In whichever currency the user thinks in."""
    example = "'4/GB' or '$80/TB'"
    number, unit = _split(str(value).lstrip("$€£¥ "), example)
    currency, _, size = unit.partition("/")
    per_byte = number / _scale(value, size, _BYTES, example)
    return per_byte * _scale(value, re.sub(_CURRENCY, "", currency), _THOUSANDS, example)


def count(value: object) -> int:
    """30K is 30,000."""
    example = _COUNT_EXAMPLE
    number, unit = _split(value, example)
    exact = number * _scale(value, re.sub("tokens?$", "", unit), _COUNTS, example)
    # YAML reads 30.000, which is thirty thousand in much of the world, as the float 30.0.
    if not math.isclose(exact, round(exact)) or re.fullmatch(r"\d+\.\d*", str(value).strip()):
        raise InputError(f"{value!r} is not a whole number. Write it like {example}.")
    return round(exact)


def factor(value: object) -> float:
    example = "2.5 or 10x"
    number, unit = _split(value, example)
    return number * _scale(value, unit, {"": 1, "x": 1, "×": 1}, example)


def share(value: object) -> float:
    example = "0.95 or '95%'"
    number, unit = _split(value, example)
    number /= _scale(value, unit, {"": 1, "%": 100}, example)
    if number > 1:
        raise InputError(f"{value!r} is more than the whole. Write it like {example}.")
    return number


def for_pages() -> dict[str, object]:
    """What a page's script needs to read a count or a size as `count` and `size_bytes` do."""
    return {
        "pattern": _QUANTITY.pattern,
        "largest": _LARGEST,
        "count": {"scales": _COUNTS, "example": _COUNT_EXAMPLE},
        "size": {"scales": _BYTES, "example": _SIZE_EXAMPLE},
    }


def round_up(size: int) -> int:
    """To the three digits that are shown, so that a size typed back in still meets its target."""
    step: int = 10 ** max(0, len(str(size)) - 3)
    return -(-size // step) * step


def show_bytes(size: float) -> str:
    return str(format_size(round(float(f"{size:.3g}"))))


def show_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show_seconds(seconds: float) -> str:
    return f"{show_number(seconds)} s" if seconds >= 0.9995 else f"{show_number(seconds * 1e3)} ms"


def show_span(seconds: float) -> str:
    """A stretch of a log, which may be days long."""
    for unit, size, least in (("days", 86400, 3), ("h", 3600, 2), ("min", 60, 2)):
        if seconds >= size * least:
            return f"{show_number(seconds / size)} {unit}"
    return show_seconds(seconds) if seconds else "0 s"


def typed_bytes(size: float) -> str:
    """For a command line: one word that reads back as exactly this size."""
    power = min(4, max(0, (len(str(round(size))) - 1) // 3))
    return f"{size / 1000**power:.15g}{' KMGT'[power].strip()}B"
