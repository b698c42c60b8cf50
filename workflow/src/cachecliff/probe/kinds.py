"""The kinds of experiment, and reading a protocol or a seal for one. Standard library only."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachecliff.errors import InputError, naming, unknown_name
from cachecliff.files import sha256_bytes
from cachecliff.probe.experiments import byte_true, pollution, set_conflict, step_times, survival
from cachecliff.probe.protocol import KEYS, Protocol, read_document
from cachecliff.records import Digest

SEAL_VERSION = 1
EXPERIMENTS = {
    "survival": survival.EXPERIMENT,
    "pollution": pollution.EXPERIMENT,
    "set-conflict": set_conflict.EXPERIMENT,
    "step-times": step_times.EXPERIMENT,
    "byte-true": byte_true.EXPERIMENT,
}


def parse_protocol(given: Any) -> Protocol:
    if not isinstance(given, dict):
        raise InputError('a protocol must be an object, such as {"device": "cpu"}.')
    for key in given:
        if key not in KEYS:
            raise unknown_name("protocol key", str(key), KEYS)
    given = {key: value for key, value in given.items() if value is not None}
    kind = KEYS["kind"]("kind", given.get("kind", "survival"))
    device = KEYS["device"]("device", given.get("device", "cpu" if kind == "survival" else "cuda"))
    design = EXPERIMENTS[kind]
    if device not in design.defaults:
        raise InputError(f'protocol: {kind} protocols need "device": "cuda".')
    defaults = {"kind": kind, "device": device, "decision_rule": design.rule, **design.defaults[device]}
    if "blobs" in given and "low_confidence" in defaults:
        # The publication declared its smallest blob low-confidence. Other blobs are the user's to declare.
        defaults["low_confidence"] = []
    values = {key: value for key, value in (defaults | given).items() if value is not None}
    protocol = Protocol(**{key: KEYS[key](key, value) for key, value in values.items()})
    common = {"model", "l2_bytes", "seed", *["timing"] * (device == "cpu")}
    for key in sorted(given.keys() - defaults.keys() - common):
        if (value := getattr(protocol, key)) and value != getattr(Protocol, key):
            raise InputError(f"protocol: {key} means nothing to a {kind} protocol; leave it out.")
    for key in sorted(defaults.keys() - protocol.to_json().keys()):
        # It would not be written, and whoever read the protocol back would fill in the default.
        if defaults[key]:
            raise InputError(f"protocol: {key} cannot be {given[key]!r}; give at least one, or leave it out.")
    rule = protocol.decision_rule
    if rule and rule != design.rule and wording_id(rule) not in design.wordings:
        raise InputError(
            "protocol: decision_rule is fixed for each kind; leave it out, and set tolerance if need be."
        )
    if fault := design.fault(protocol):
        raise InputError(f"protocol: {fault}.")
    return protocol


def wording_id(rule: str) -> str:
    return sha256_bytes(rule.encode(errors="replace"))[:16]


@dataclass(frozen=True)
class Sealed:
    """All that the probe reads of a seal. The predictions are not its business."""

    test: str
    protocol: Protocol
    digest: Digest
    path: Path


def read_seal(path: Path, expected_sha256: str | None = None) -> Sealed:
    seal, digest = read_document(path)
    with naming(path):
        if expected_sha256 is not None and digest != expected_sha256.lower():
            raise InputError(
                f"its SHA-256 is {digest}, not {expected_sha256}. Copy the seal from the ledger again."
            )
        if not isinstance(seal, dict) or seal.get("format") != "cachecliff.seal":
            raise InputError('not a seal: it lacks "format": "cachecliff.seal".')
        if seal.get("version") not in range(1, SEAL_VERSION + 1):
            raise InputError(f"seal version {seal.get('version')!r:.20} needs a newer cachecliff.")
        return Sealed(str(seal.get("test", path.stem)), parse_protocol(seal.get("protocol")), digest, path)
