"""What a campaign measures and on which device. Standard library only, so a seal can be checked anywhere."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from cachecliff.errors import InputError, unknown_name
from cachecliff.files import sha256_bytes
from cachecliff.records import Digest, Json, always, encode

# The most valuable first, which is the order of `probe --all`.
KINDS = ("survival", "pollution", "set-conflict", "step-times", "byte-true")
DEVICES = ("cpu", "cuda")
# How a CPU times its sampled lines: all in one dependent chase, or each on its own.
CHASE, LINES = "chase", "lines"
SAMPLED, WHOLE_READ = "sampled", "whole-read"
# The unprotected arm pollutes with plain reads. The last three differ from it only in their polluter.
UNPROTECTED, PROTECTED = "unprotected", "protected"
WRITES, SHARED_READS, EVICT_FIRST = "writes", "shared-reads", "evict-first"
# A GPU line, and a whole number of lines on every CPU with lines of 32 to 128 bytes.
GRAIN_BYTES = 128
MAX_FILE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Protocol:
    """A campaign. Sizes are shares of the device's L2. Build one with `kinds.parse_protocol`, which fills defaults.

    Each experiment says which fields it reads. A new field takes a plain default, and is then not written.
    """

    kind: str
    device: str
    model: str | None = always(None)
    l2_bytes: int | None = always(None)
    blobs: tuple[float, ...] = always(())
    levels: tuple[float, ...] = always(())
    repeats: int = always(5)
    arms: tuple[str, ...] = always(())
    low_confidence: tuple[float, ...] = always(())
    seed: int = always(0)
    tries: int = always(1)
    set_asides: tuple[float, ...] = always(())
    pool: float | None = always(None)
    time_limit_s: int | None = always(None)
    tolerance: float | None = always(None)
    # The kind fixes the rule, so two wordings of it make one protocol. Each keeps the words it was read with.
    decision_rule: str | None = field(default=None, compare=False, metadata={"always": True})
    models: tuple[str, ...] = ()
    prefills: tuple[tuple[int, int], ...] = ()
    decodes: tuple[tuple[int, int], ...] = ()
    timing: str = CHASE

    def to_json(self) -> Json:
        encoded: Json = encode(self)
        return encoded

    def blob_bytes(self, l2_bytes: int) -> tuple[int, ...]:
        return _in_bytes(self.blobs, l2_bytes)

    def pollution_bytes(self, l2_bytes: int) -> tuple[int, ...]:
        return _in_bytes(self.levels, l2_bytes)

    def require_device(self, name: str, l2_bytes: int | None) -> None:
        """Refuse any device but the one named. Only letter case, spacing and a leading NVIDIA may differ."""
        if self.model is not None and _model_words(self.model) != _model_words(name):
            raise InputError(
                f"the protocol is for {self.model!r}, but this device is {name!r}. "
                "Run it on that device, or set up a new test for this one."
            )
        if None not in (self.l2_bytes, l2_bytes) and self.l2_bytes != l2_bytes:
            raise InputError(
                f"the protocol is for an L2 of {self.l2_bytes:,} bytes, but this {name} has {l2_bytes:,}. "
                "Run it on that device, or set up a new test for this one."
            )


def read_document(path: Path) -> tuple[Any, Digest]:
    """A JSON file and the SHA-256 of the very bytes that were parsed."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB, which no probe file is.")
    try:
        return json.loads(data, parse_constant=_refuse_constant), Digest(sha256_bytes(data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}. If it was cut off, copy it again.") from error


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _in_bytes(shares: tuple[float, ...], l2_bytes: int) -> tuple[int, ...]:
    return tuple(round(share * l2_bytes / GRAIN_BYTES) * GRAIN_BYTES for share in shares)


def _model_words(name: str) -> str:
    return " ".join(name.casefold().split()).removeprefix("nvidia ")


def _bad(key: str, value: Any, wanted: str) -> InputError:
    return InputError(f"protocol: {key} must be {wanted}, not {value!r:.60}.")


def _choice(known: tuple[str, ...], key: str, value: Any) -> str:
    if value not in known:
        raise unknown_name(f"protocol {key}", str(value), known)
    return str(value)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _bad(key, value, "text")
    return value


def _whole(low: int, high: int, key: str, value: Any) -> int:
    if type(value) not in (int, float) or not low <= value <= high or value % 1:
        raise _bad(key, value, f"a whole number from {low:,} to {high:,}")
    return int(value)


def _number(low: float, high: float, key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise _bad(key, value, f"a number from {low} to {high}")
    return float(value)


def _shares(low: float, high: float, key: str, value: Any) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) > 200:
        raise _bad(key, value, "a list of at most 200 shares of the L2")
    shares = sorted(_number(low, high, f"each of {key}, a share of the L2,", share) for share in value)
    if any(above - below < 0.002 for below, above in pairwise(shares)):
        raise _bad(key, value, "shares at least 0.002 apart")
    return tuple(shares)


def _names(key: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise _bad(key, value, "a list of names")
    names = tuple(_text(f"each of {key}", name) for name in value)
    if len(set(names)) < len(names):
        raise InputError(f"protocol: {key} has a name twice.")
    return names


def _pairs(key: str, value: Any) -> tuple[tuple[int, int], ...]:
    is_list = isinstance(value, list | tuple) and len(value) <= 200
    if not is_list or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        raise _bad(key, value, "a list of at most 200 pairs of whole numbers")
    return tuple((_whole(1, 2**17, key, first), _whole(0, 2**17, key, second)) for first, second in value)


KEYS: dict[str, Callable[[str, Any], Any]] = {
    "kind": partial(_choice, KINDS),
    "device": partial(_choice, DEVICES),
    "timing": partial(_choice, (CHASE, LINES)),
    **dict.fromkeys(("model", "decision_rule"), _text),
    "l2_bytes": partial(_whole, 2**16, 2**32),
    **dict.fromkeys(("blobs", "low_confidence"), partial(_shares, 0.05, 2)),
    "levels": partial(_shares, 0, 4),
    "repeats": partial(_whole, 5, 200),
    **dict.fromkeys(("arms", "models"), _names),
    "seed": partial(_whole, 0, 2**32 - 1),
    "tries": partial(_whole, 1, 99),
    "set_asides": partial(_shares, 0.01, 1),
    "pool": partial(_number, 2, 4),
    "time_limit_s": partial(_whole, 1, 86_400),
    "tolerance": partial(_number, 0, 16),
    **dict.fromkeys(("prefills", "decodes"), _pairs),
}
