"""What `cachecliff probe` and `python -m cachecliff.probe` both do."""

import signal
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from cachecliff.errors import InputError, naming, unknown_name
from cachecliff.files import MEASUREMENT, claim_output
from cachecliff.probe.advice import summary
from cachecliff.probe.kinds import parse_protocol, read_seal
from cachecliff.probe.measurement import Measurement, parse_measurement, read_measurement, write_measurement
from cachecliff.probe.protocol import DEVICES, LINES, Protocol, read_document
from cachecliff.probe.run import measure
from cachecliff.records import Digest

# An unsealed CPU run is made again on a finer grid while a 95% interval is wider than this share of the L2.
NARROW = 0.1
MOST_REFINEMENTS = 2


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
    protocol: Protocol,
    digest: Digest | None,
    free: set[str],
    source: Path | None,
    output: Path | None,
    force: bool,
) -> None:
    # Before the campaign, since the time on a GPU is paid for.
    place = claim_output(output, MEASUREMENT, [source], force)
    if output and _is_held_out_data(output):
        raise InputError(
            f"{output} holds a measurement made under a seal. Keep it, and give -o another name."
        )
    measurement = measure(protocol, digest)
    for _ in range(MOST_REFINEMENTS if free else 0):
        if not (finer := refined(parse_measurement(measurement), free)):
            break
        grid = f"{len(finer.levels)} levels and {finer.repeats} repeats"
        print(f"An interval is still wide, so measuring again with {grid}.", file=sys.stderr)
        measurement = measure(finer, None)
    if place:
        with place.writing() as partial:
            write_measurement(partial, measurement)
    print(summary(parse_measurement(measurement)), file=sys.stdout if output is None else sys.stderr)


def refined(measurement: Measurement, free: set[str]) -> Protocol | None:
    """A protocol with more repeats, and more levels where a half point may lie. None if that would not help.

    Nothing is pooled, so the last measurement is an ordinary one of the protocol that it names.
    """
    protocol, l2_bytes = measurement.protocol, measurement.l2_bytes or 1
    intervals = [curve.interval_bytes for curve in measurement.curves if curve.sampled]
    spans = [(low / l2_bytes, (high or 9 * l2_bytes) / l2_bytes) for low, high in intervals]
    wide = [(low, high) for low, high in spans if high - low > NARROW]
    if not wide and not (measurement.inconclusive and measurement.curves):
        return None
    levels = set(protocol.levels)
    for below, above in pairwise(protocol.levels):
        if above - below > NARROW / 2 and any(low < above and high > below for low, high in wide):
            levels.add(round((below + above) / 2, 4))
    if any(high > protocol.levels[-1] for _, high in wide):
        levels |= {3.0, 4.0}
    more = {"levels": sorted(levels), "repeats": 2 * protocol.repeats}
    try:
        finer = parse_protocol(protocol.to_json() | {key: more[key] for key in free})
    except InputError:  # It would pass the limits on a campaign's size.
        return None
    return None if finer == protocol else finer


def _choose_protocol(
    device: str | None, seal: Path | None, seal_sha256: str | None, protocol: Path | None
) -> tuple[Protocol, Digest | None, set[str]]:
    """Also the seal's digest, and the keys of the grid that the probe may choose."""
    if seal is not None and protocol is not None:
        raise InputError("a seal holds its own protocol. Give --seal or --protocol, not both.")
    if seal is None and seal_sha256 is not None:
        raise InputError("--seal-sha256 checks a seal. Give --seal too.")
    digest, free = None, set[str]()
    given: Any = {}
    if seal is not None:
        sealed = read_seal(seal, seal_sha256)
        chosen, digest = sealed.protocol, sealed.digest
    elif protocol is not None:
        given, _ = read_document(protocol)
    if seal is None:
        with naming(protocol):
            chosen = parse_protocol({"device": device} | given if isinstance(given, dict) else given)
        # A protocol that fixes its grid, as a study's does, is run as it is written.
        if chosen.device == "cpu" and (free := {key for key in ("levels", "repeats") if not given.get(key)}):
            chosen = replace(chosen, timing=given.get("timing") or LINES)
    if device not in (None, chosen.device):
        raise InputError(f"{seal or protocol} is for {chosen.device}, not {device}. Leave --device out.")
    return chosen, digest, free


def _is_held_out_data(path: Path) -> bool:
    try:
        return path.is_file() and bool(read_measurement(path).seal)
    except InputError:
        return False
