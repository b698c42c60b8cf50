"""What `cachecliff probe` and `python -m cachecliff.probe` both do."""

import os
import signal
import sys
from pathlib import Path

from cachecliff.errors import InputError, unknown_name
from cachecliff.probe import measure
from cachecliff.probe.experiments.survival.curves import Curve
from cachecliff.probe.measurement import Measurement, parse_measurement, read_measurement, write_measurement
from cachecliff.probe.protocol import DEVICES, Protocol, read_document, read_seal
from cachecliff.records import Digest


def probe_command(
    device: str | None, seal: Path | None, seal_sha256: str | None, protocol: Path | None, output: Path | None
) -> None:
    chosen, digest = _choose_protocol(device, seal, seal_sha256, protocol)
    if output is not None:
        _require_writable(output, seal or protocol)
    # A scheduler ends a job with SIGTERM. Unwinding gives the GPU its set-aside limit back.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        measurement = measure(chosen, digest)
    finally:
        signal.signal(signal.SIGTERM, before)
    if output is not None:
        write_measurement(output, measurement)
    print(summary(parse_measurement(measurement)), file=sys.stdout if output is None else sys.stderr)


def _choose_protocol(
    device: str | None, seal: Path | None, seal_sha256: str | None, protocol: Path | None
) -> tuple[Protocol, Digest | None]:
    if device is not None and device not in DEVICES:
        raise unknown_name("device", device, DEVICES)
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
            chosen = Protocol.from_json({"device": device} | given if isinstance(given, dict) else given)
        except InputError as error:
            raise InputError(f"{protocol}: {error}") from None
    else:
        chosen = Protocol.from_json({"device": device})
    if device not in (None, chosen.device):
        raise InputError(f"{seal or protocol} is for {chosen.device}, not {device}. Leave --device out.")
    return chosen, digest


def _require_writable(output: Path, source: Path | None) -> None:
    """Find out before the campaign, since the time on a GPU is paid for."""
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is a folder or a device. Give -o a file name.")
    if source is not None and output.exists() and output.samefile(source):
        raise InputError(f"{output} is the input. Give -o another name.")
    if _is_held_out_data(output):
        raise InputError(
            f"{output} holds a measurement made under a seal. Keep it, and give -o another name."
        )
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is not a folder that can be written to. Give -o another place.")


def _is_held_out_data(path: Path) -> bool:
    try:
        return path.exists() and bool(read_measurement(path).seal)
    except InputError:
        return False


def summary(measurement: Measurement) -> str:
    l2_bytes = measurement.l2_bytes
    size = f"{l2_bytes:,} bytes" if l2_bytes else "unknown size"
    sealed = f"seal {measurement.seal[:12]}" if measurement.seal else "unsealed"
    lines = [f"{measurement.name}, L2 of {size} ({measurement.evidence}, {sealed})"]
    if l2_bytes and measurement.curves:
        lines += [
            "",
            "Sizes are shares of the L2. Half of the blob is gone after the pollution under 'half'.",
            f"{'arm or control':<16}{'blob':>5}{'unpolluted':>12}{'half':>7}  95% interval",
            *(_row(curve, l2_bytes) for curve in (*measurement.curves, *measurement.controls)),
        ]
    if measurement.protected_unavailable:
        lines.append(f"protected arm unavailable: {measurement.protected_unavailable}")
    if measurement.byte_true_verdict:
        lines.append(f"whole-read estimator against DRAM bytes: {measurement.byte_true_verdict}")
    if measurement.inconclusive:
        lines.append(f"inconclusive: {measurement.inconclusive}")
    return "\n".join(lines)


def _row(curve: Curve, l2_bytes: int) -> str:
    low, high = curve.interval_bytes
    initial = f"{curve.sampled.absolute[0]:.0%}" if curve.sampled else "-"
    half = "none" if curve.half_survival_bytes is None else f"{curve.half_survival_bytes / l2_bytes:.3f}"
    interval = f"{low / l2_bytes:.3f} " + ("or more" if high is None else f"to {high / l2_bytes:.3f}")
    flag = f"  low confidence: {curve.low_confidence_reason}" if curve.low_confidence else ""
    return f"{curve.arm:<16}{curve.blob:>5.2f}{initial:>12}{half:>7}  {interval}{flag}"
