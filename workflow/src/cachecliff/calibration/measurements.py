"""Measured times, and the servers that they were measured on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachecliff import settings
from cachecliff.calibration.loads import LoadRun
from cachecliff.calibration.points import Point
from cachecliff.serving.server import Server, build_server
from cachecliff.simulator.spec import Deployment, Machine


@dataclass(frozen=True)
class Measurements:
    points: list[Point] = field(default_factory=list)
    loads: list[LoadRun] = field(default_factory=list)


@dataclass
class Described:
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
            flags = vars(settings.build(Machine, self.given))
            keys: dict[str, Any] = stated | {name: flags[name] for name in flags.keys() & self.given.keys()}
            # A path in a flag starts at the working folder instead.
            for name in {"model", "gpu"} & self.given.keys():
                if isinstance(keys[name], str) and Path(keys[name]).exists():
                    keys[name] = str(Path(keys[name]).absolute())
            self._built[key] = build_server(**keys, folder=folder)
        return self._built[key]

    def deployed(self, server: Server) -> Deployment:
        """With the scheduler's limits and the like that the flags give."""
        return settings.build(Deployment, self.given, server=server)
