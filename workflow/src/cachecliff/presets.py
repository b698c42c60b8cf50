"""Find a preset by the name that a person would type."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from cachecliff.errors import unknown_name

_PACKAGES = {"model": "models", "gpu": "hardware", "tier": "hardware"}

# Words that name a maker or a fine-tune, and say nothing of the shape.
_DECORATION = re.compile(r"^(meta|nvidia)[-_ ]|[-_ ](instruct|chat|hf|it|base|thinking)(?![a-z0-9])")


@cache
def presets(kind: str) -> dict[str, dict[str, Any]]:
    """The entries of `presets/KINDs.toml`."""
    path = Path(__file__).with_name(_PACKAGES[kind]) / "presets" / f"{kind}s.toml"
    entries = tomllib.loads(path.read_text(encoding="utf-8"))
    for key, entry in entries.items():
        if like := entry.pop("like", None):
            entries[key] = entries[like] | {"aliases": []} | entry
    return entries


def _plain(name: str) -> str:
    return _DECORATION.sub("", name.strip().lower().rpartition("/")[2])


def _squeezed(name: str) -> str:
    # A separator between digits is kept, since "llama-3.1-8b" is not "llama-3-18b".
    return re.sub(r"(?<!\d)-|-(?!\d)", "", re.sub(r"[-_. ]+", "-", name))


def find_preset(kind: str, name: str) -> tuple[str, str, dict[str, Any]]:
    """The preset's own name, the one of its names that matched, and its figures."""
    names = {alias: key for key, entry in presets(kind).items() for alias in (key, *entry.get("aliases", ()))}
    for alias, key in names.items():
        if _squeezed(alias) == _squeezed(_plain(name)):
            return key, alias, {k: v for k, v in presets(kind)[key].items() if k not in ("aliases", "source")}
    raise unknown_name(kind, _plain(name), presets(kind) if kind == "gpu" else names)
