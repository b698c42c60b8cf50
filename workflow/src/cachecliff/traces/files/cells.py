"""One cell of a log as a count, a block id or a label."""

import hashlib
import json
import re
from typing import Any
from unicodedata import normalize

NEGATIVE_SALT = 0x9E3779B97F4A7C15
_WHOLE_NUMBER = re.compile(r"\+?(\d{1,18}|[1-9]\d{0,2}(?:[,' \xa0\u202f]\d{3}){1,5})(?:[.,]00?)?")
_ROUNDED = re.compile(r"\s*-?\d[.,]\d+[eE]\+\d+\s*")
_SCIENTIFIC = re.compile(r"\s*(\d)(?:[.,](\d{1,30}))?[eE]\+?(\d\d?)\s*")
# What exports write for a missing name. Read as one, it would join strangers into a conversation.
_NO_NAME = {"-", "na", "n/a", "#n/a", "<na>", "nan", "nil", "none", "null", "undefined", "unknown", "\\n"}
_INTEGER_TEXT = re.compile(r"-?[1-9][0-9]{0,99}|0|0[xX][0-9a-fA-F]+")

# A list as JSON, PostgreSQL, Python, NumPy or PyTorch writes it.
_BRACKETED = re.compile(r"(?:tensor|array)\(\[(.*)\][^][]*\)|\[(.*)\]|\{(.*)\}|\((.*)\)|(.*)", re.DOTALL)


def is_blank(cell: Any) -> bool:
    """Null, empty, or the NaN that pandas writes for either."""
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def shown(cell: Any) -> str:
    """A cell for an error message. Only what looks like a number or a date is quoted, never prose."""
    if is_blank(cell):
        return "missing"
    if isinstance(cell, str | int | float) and re.fullmatch(r"[-+\d\s.,:/eETZ]{1,40}|-?inf", str(cell)):
        return repr(cell)
    kinds = {str: "text", list: "a list", dict: "an object", bool: "true or false"}
    return kinds.get(type(cell), "another kind of value")


def all_spelt(cells: list[Any], pattern: str) -> bool:
    """Whether every cell is text of this form. Asking once for a whole column is far faster than for each cell."""
    if set(map(type, cells)) != {str}:
        return False
    lines = "\n".join(cells) + "\n"
    return lines.count("\n") == len(cells) and bool(re.fullmatch(f"(?:{pattern}\n)*+", lines, re.ASCII))


def whole_number(cell: Any) -> int | None:
    if isinstance(cell, str):
        match = _WHOLE_NUMBER.fullmatch(cell.strip())
        return int(re.sub(r"\D", "", match[1])) if match else None
    if type(cell) is int or (type(cell) is float and cell.is_integer()):
        return int(cell)
    return None


def significant_digits(cell: Any) -> int:
    """How many digits a number such as 3.914E+03 shows, or 0 for any other cell."""
    match = _SCIENTIFIC.fullmatch(cell) if isinstance(cell, str) else None
    return 1 + len(match[2] or "") if match else 0


def exact_scientific(cell: Any, digits: int) -> int | None:
    """3.914E+03 as 3914, if a column that shows this many digits cannot have rounded it."""
    if not significant_digits(cell):
        return None
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() and value < 10**digits else None


def is_true(cell: Any) -> bool:
    return str(cell).strip().lower() in ("true", "t", "1", "yes")


def decoded(cell: Any) -> Any:
    """A list or an object, which a CSV or a database export writes as JSON in a string. Other cells stay."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            pass
    return cell


def as_object(cell: Any) -> dict[str, Any]:
    """The keys of a cell: an object, a Parquet map, or OpenTelemetry's list of keys and values."""
    cell = decoded(cell)
    if isinstance(cell, list):
        if all(isinstance(pair, tuple) for pair in cell):
            return {str(key): value for key, value in cell}
        pairs = (pair for pair in cell if isinstance(pair, dict) and "key" in pair)
        return {str(pair["key"]): _otlp_value(pair.get("value")) for pair in pairs}
    return cell if isinstance(cell, dict) else {}


def _otlp_value(typed: Any) -> Any:
    """OTLP wraps a value in an object that names its type: {"intValue": "7"}."""
    if not isinstance(typed, dict):
        return typed
    kind, value = next(iter(typed.items()), ("", None))
    if not isinstance(value, dict):
        return value
    values = value.get("values") or []
    return list(map(_otlp_value, values)) if kind.lower().startswith("array") else as_object(values)


def label(*parts: object) -> int:
    """A name as 63 bits, the same in every run, and never 0, which stands for no name."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()) >> 1 or 1


def name_in(cell: Any) -> str:
    """A name, or "" for none. 7, 7.0 and " 7" are one name, because saving as CSV turns each into another."""
    name = str(int(cell) if type(cell) is float and cell.is_integer() else cell).strip()
    return "" if is_blank(cell) or name.lower() in _NO_NAME else name


def name_label(cell: Any) -> int:
    return label(normalize("NFKC", name)) if (name := name_in(cell)) else 0


def is_rounded(cell: Any) -> bool:
    """A long id that went through a float, as in a spreadsheet, and may now equal others."""
    if isinstance(cell, str):
        return bool(_ROUNDED.fullmatch(cell))
    return type(cell) is float and abs(cell) >= 2**53


def ids_in_text(cell: str, *, only_numbers: bool) -> list[str] | None:
    """None unless the text is one whole, flat list. Token ids are numbers, and block ids may be any word."""
    parts = _BRACKETED.fullmatch(cell.strip())
    inside = re.sub(r"np\.u?int\d+\((-?\d+)\)", r"\1", parts[parts.lastindex or 0] if parts else "")
    ids = re.findall(r"""[^\s,;|'"]+""", inside)
    if only_numbers:
        return ids if cell.strip() and all(id.removeprefix("-").isdigit() for id in ids) else None
    cut_or_nested = re.search(r"[][(){}…]|\.\.\.", inside)
    return None if cut_or_nested or _NO_NAME.intersection(map(str.lower, ids)) else ids


def raw_id(cell: Any) -> int:
    """An id as 64 bits. Ids that need more are hashed. Raises TypeError for what is no id."""
    if isinstance(cell, str) and _INTEGER_TEXT.fullmatch(cell):
        cell = int(cell, 0)
    elif type(cell) is float and cell.is_integer() and not is_rounded(cell):
        cell = int(cell)
    if type(cell) is int:
        if 0 <= cell < 2**64:
            return cell
        return cell % 2**64 ^ NEGATIVE_SALT if -(2**64) < cell < 0 else label(hex(cell))
    if isinstance(cell, str | bytes) and cell and not is_rounded(cell):
        return label(cell)
    raise TypeError
