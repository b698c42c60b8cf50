"""What `cachecliff probe` and `python -m cachecliff.probe` both do."""

import signal
import sys
from pathlib import Path

from cachecliff.errors import InputError, unknown_name
from cachecliff.files import MEASUREMENT, claim_output
from cachecliff.probe.advice import summary
from cachecliff.probe.kinds import parse_protocol, read_seal
from cachecliff.probe.measurement import parse_measurement, read_measurement, write_measurement
from cachecliff.probe.protocol import DEVICES, Protocol, read_document
from cachecliff.probe.run import measure
from cachecliff.records import Digest


def probe_command(
    device: str | None,
    seal: Path | None,
    seal_sha256: str | None,
    protocol: Path | None,
    output: Path | None,
    seals: Path | None = None,
    minutes: float | None = None,
    force: bool = False,
) -> None:
    if device is not None and device not in DEVICES:
        raise unknown_name("device", device, DEVICES)
    if seals is None and minutes is not None:
        raise InputError("--minutes limits a run of several seals. Give --all too.")
    if seals is not None and (seal or seal_sha256 or protocol or not output or output.is_file()):
        raise InputError("--all needs -o with a folder, and goes with no --seal or --protocol.")
    if minutes is not None and not 0 < minutes <= 10_000:
        raise InputError(f"--minutes must be above 0 and at most 10,000, not {minutes:g}.")
    # A scheduler ends a job with SIGTERM. Unwinding gives the GPU its set-aside limit back.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if seals is not None and output is not None:
            from cachecliff.probe.batch import run_all

            run_all(seals, output, minutes, device)
        else:
            _run_one(*_choose_protocol(device, seal, seal_sha256, protocol), seal or protocol, output, force)
    finally:
        signal.signal(signal.SIGTERM, before)


def _run_one(
    protocol: Protocol, digest: Digest | None, source: Path | None, output: Path | None, force: bool
) -> None:
    # Before the campaign, since the time on a GPU is paid for.
    place = claim_output(output, MEASUREMENT, [source], force)
    if output and _is_held_out_data(output):
        raise InputError(
            f"{output} holds a measurement made under a seal. Keep it, and give -o another name."
        )
    measurement = measure(protocol, digest)
    if place:
        with place.writing() as partial:
            write_measurement(partial, measurement)
    print(summary(parse_measurement(measurement)), file=sys.stdout if output is None else sys.stderr)


def _choose_protocol(
    device: str | None, seal: Path | None, seal_sha256: str | None, protocol: Path | None
) -> tuple[Protocol, Digest | None]:
    if seal is not None and protocol is not None:
        raise InputError("a seal holds its own protocol. Give --seal or --protocol, not both.")
    if seal is None and seal_sha256 is not None:
        raise InputError("--seal-sha256 checks a seal. Give --seal too.")
    digest = None
    if seal is not None:
        sealed = read_seal(seal, seal_sha256)
        chosen, digest = sealed.protocol, sealed.digest
    elif protocol is not None:
        given, _ = read_document(protocol)
        try:
            chosen = parse_protocol({"device": device} | given if isinstance(given, dict) else given)
        except InputError as error:
            raise InputError(f"{protocol}: {error}") from None
    else:
        chosen = parse_protocol({"device": device})
    if device not in (None, chosen.device):
        raise InputError(f"{seal or protocol} is for {chosen.device}, not {device}. Leave --device out.")
    return chosen, digest


def _is_held_out_data(path: Path) -> bool:
    try:
        return path.is_file() and bool(read_measurement(path).seal)
    except InputError:
        return False
