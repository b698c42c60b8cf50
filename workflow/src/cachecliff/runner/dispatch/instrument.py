"""What a job measures with. The rest of dispatch knows an instrument only by this."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from cachecliff.records import Json
from cachecliff.runner.dispatch.job import Job

# By the protocol's `kind`. Every other kind is an experiment of the L2 probe.
_INSTRUMENTS = {"server": "server:SERVER"}


@dataclass(frozen=True)
class Taken:
    """What a job's measurement says of itself. `attachments` are the raw files that it names by digest."""

    protocol: Json
    seal: str | None
    evidence: str
    attachments: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Instrument:
    name: str
    device: Callable[[Json], str]
    """Of a protocol."""
    require_ready: Callable[[Job, Json, bool], None]
    """Names what a job would lack. The flag is false if the job will run under another Python than this one."""
    measure: Callable[[Path, Path | None, str | None], None]
    """Runs inside the job, given its folder, its seal and the seal's digest. It publishes by rename."""
    read: Callable[[Path], Taken]


def instrument_of(protocol: Json) -> Instrument:
    name = _INSTRUMENTS.get(protocol.get("kind", ""), "probe:PROBE")
    found: Instrument = resolve_name(f"cachecliff.runner.dispatch.{name}")
    return found
