"""The files that a scenario in the config reads. `resource` is the rules' own look-up."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cachecliff.documents import read_yaml
from cachecliff.errors import InputError


def scenario_files(entry: dict[str, Any], resource: Callable[[str], str]) -> list[str]:
    """The scenario's file and then those that it names, so that the receipt holds them too."""
    own = [Path(resource(entry["file"]))] if "file" in entry else []
    layers = [(Path(), entry["with"])]
    with suppress(InputError):  # The step reads the file again, and reports it.
        layers += [(path.parent, read_yaml(path)) for path in own]
    named = [
        folder / str(keys.get(key)) for folder, keys in layers for key in ("model", "gpu", "calibration")
    ]
    return [str(path) for path in own + [path for path in named if path.is_file()]]
