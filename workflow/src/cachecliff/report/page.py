"""Render a self-contained HTML page. Every page comes through here."""

import base64
import re
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from cachecliff import units
from cachecliff.report.charts import library
from cachecliff.report.claims import prose

_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:m?s|min|h|[KMGT]B)\b)")
_RANGE = re.compile(r" (\([^()]*(?:–| to )[^()]*\))$")


def _number(value: float | str | None, digits: int = 4) -> str:
    if value is None:
        return "–"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 10**digits else f"{value:,.{digits}g}"


def _percent(share: float, places: int = 1) -> str:
    return f"{100 * share:z.{places}f}%"


def _cell(value: object) -> Markup:
    """A figure stays on one line with its unit, and its range goes beneath it."""
    unbroken = _BEFORE_UNIT.sub("\u00a0", str(escape(value)))
    return Markup(_RANGE.sub(r' <small class="range">\1</small>', unbroken))


def render(template: str, **context: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("cachecliff.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "percent": _percent,
        "prose": prose,
        "cell": _cell,
        "base_name": lambda path: PurePath(path).name,
        "svg_uri": lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg).decode(),
    }
    environment.globals |= {"chart_library": library, "quantities": units.for_pages()}
    return environment.get_template(template).render(context).encode()
