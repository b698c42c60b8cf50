"""Measured times, and the servers that they were measured on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachecliff.calibration.loads import LoadRun
from cachecliff.calibration.points import Point
from cachecliff.serving.server import Server, build_server


@dataclass(frozen=True)
class Measurements:
    points: list[Point] = field(default_factory=list)
    loads: list[LoadRun] = field(default_factory=list)


@dataclass
class Servers:
    """`given` holds the flags that describe the server. A flag wins over what a file says."""

    given: dict[str, Any] = field(default_factory=dict)
    _built: dict[tuple[object, ...], Server] = field(default_factory=dict)

    @property
    def unnamed(self) -> list[str]:
        return [key for key in ("model", "gpu") if key not in self.given]

    def named(self, folder: Path, **stated: Any) -> Server:
        """A path in a file starts at the file's `folder`."""
        key = (folder, *sorted(stated.items()))
        if key not in self._built:
            # A path in a flag starts at the working folder instead.
            paths = {name: Path(self.given[name]) for name in ("model", "gpu") if name in self.given}
            here = {name: str(path.absolute()) for name, path in paths.items() if path.exists()}
            keys: dict[str, Any] = stated | self.given | here
            self._built[key] = build_server(**keys, folder=folder)
        return self._built[key]
