"""Keep the folders and secrets of this machine out of what a run records and publishes."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OUTSIDE = ".../"
"""Stands for the folder of a file that is not in the study's."""
FILE_KEYS = ("model", "gpu", "prefill_gpu", "calibration", "step_time", "drafter")
"""The settings of a server that may name a file."""
_PATH_START = r"(?:~[\w.-]*|\.\.)?/"
# These hold what users call things, which may begin with a slash.
_NO_PATHS = ("columns", "title")
_IN_SHELL = re.compile(rf"""(?<![\w/.}})])(?!/dev/){_PATH_START}(?!/)[^\s:;,"'`)]+""")
# A variable or an option that is named like a secret, a header's token, or the login in an address.
_SECRET = re.compile(
    r"""((?:KEY|TOKEN|SECRET|PASSW)\w*=|-(?:key|token|secret|password)\s+)(?:"[^"]*"|'[^']*'|\S+)"""
    r"""|(Bearer\s+)[^\s"']+|(://)[^\s/]+(?=@)""",
    re.IGNORECASE,
)


def _shown(text: str, root: Path) -> str:
    path = Path(os.path.normpath(root.absolute() / os.path.expanduser(text)))  # noqa: PTH111
    for folder in (root.absolute(), root.resolve()):
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
    return OUTSIDE + path.name


def _path_in(text: str) -> str | None:
    """The text if it is a path that starts outside the study, less a price as in `/gpus/mine.yaml=2/h`."""
    return re.sub(r"=\s*\$?[\d.,]+\s*[\w/ ]{0,8}$", "", text) if re.match(_PATH_START + ".", text) else None


def without_places(value: Any, root: Path, key: str = "") -> Any:
    """A config or a step's parameters, with each path relative to the study, or else cut to its last name."""
    if key in _NO_PATHS:
        return value
    if isinstance(value, dict):
        return {name: without_places(child, root, name) for name, child in value.items()}
    if isinstance(value, list):
        return [without_places(child, root, key) for child in value]
    if isinstance(value, str) and key in ("setup", "start"):
        return _IN_SHELL.sub(lambda found: _shown(found[0], root), _SECRET.sub(r"\1\2\3...", value))
    if isinstance(value, str) and (path := _path_in(value)):
        return _shown(path, root) + value.removeprefix(path)
    return value


def _paths(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict | list) and key not in _NO_PATHS:
        for name, child in value.items() if isinstance(value, dict) else ((key, one) for one in value):
            yield from _paths(child, name)
    elif isinstance(value, str) and key not in _NO_PATHS and (path := _path_in(value)):
        yield path.rstrip("/")


def remove_places(result: Path, given: Any, root: Path) -> None:
    """Rewrite a JSON result that quotes a path from `given`, as a title, a warning or a command may."""
    before = text = result.read_text(encoding="utf-8")
    for path in sorted(set(_paths(given)), key=len, reverse=True):
        quoted, shown = (json.dumps(one, ensure_ascii=False)[1:-1] for one in (path, _shown(path, root)))
        text = re.sub(rf"(?<![\w/.]){re.escape(quoted)}(?![\w-])", shown.replace("\\", r"\\"), text)
    if text != before:
        result.write_text(text, encoding="utf-8")
