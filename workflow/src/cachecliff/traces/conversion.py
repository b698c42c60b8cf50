"""Turn any log into a block trace that can be shared."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cachecliff.errors import InputError
from cachecliff.files import CONVERTED_TRACE, claim_output, sha256_file
from cachecliff.jit import compiled
from cachecliff.traces.chain import GOLDEN_RATIO, RawIds, scramble
from cachecliff.traces.converted import EXTRAS, write_converted
from cachecliff.traces.options import ReadOptions
from cachecliff.traces.ragged import Ints, batches
from cachecliff.traces.read import Paths, Progress, as_paths, is_frame, read_log
from cachecliff.traces.tree import MAX_EXPANDED_BLOCKS, BlockIds

MIN_KEY_BYTES = 16


@dataclass(frozen=True)
class Conversion:
    path: Path
    sha256: str
    size_bytes: int
    requests: int
    block_tokens: int
    assumptions: tuple[str, ...]


def convert(
    paths: Paths,
    output: str | os.PathLike[str],
    *,
    key: bytes | None = None,
    progress: Progress | None = None,
    force: bool = False,
    **options: Any,
) -> Conversion:
    """Write a trace with no text that gives the same answers. `options` are those of `read_trace`.

    Without a `key`, a random one is used and forgotten. Traces made with one key can be read together.
    """
    inputs = [*([] if is_frame(paths) else as_paths(paths)), options.get("tokenizer")]
    place = claim_output(Path(output), CONVERTED_TRACE, inputs, force)
    if key is not None and len(key) < MIN_KEY_BYTES:
        raise InputError(f"a key needs at least {MIN_KEY_BYTES} bytes. Make one with: openssl rand -hex 32")
    secret = hashlib.blake2b(key or secrets.token_bytes(32)).digest()
    log = read_log(paths, ReadOptions.of(**options), progress)
    requests, reading = log.requests, log.reading
    tree = requests.tree(reading)

    def blocks() -> Iterator[tuple[slice, BlockIds]]:
        for rows in batches(requests.counts):
            counts = requests.counts[rows]
            yield rows, tree.take(rows).expanded(np.zeros_like(counts), counts)

    prefixes = np.zeros(min(tree.firsts[-1], MAX_EXPANDED_BLOCKS), np.uint64)
    kept, fills, reply_fills = map(requests.extra, ("kept", "fill", "reply_fill"))
    for rows, own in blocks():
        labels = requests.logged_ids(reading, rows), kept[rows], fills[rows], reply_fills[rows]
        counts = requests.counts[rows], requests.generated_counts[rows]
        _digest_prefixes(*labels, *counts, requests.scopes[rows], own, prefixes)
    names, name_at = np.unique(requests.conversations, return_inverse=True)
    keyed_names = np.where(names == 0, 0, _keyed(names, secret, b"conversation").view(np.int64))
    arrays = {
        "hashes": _keyed(prefixes, secret, b"block"),
        "counts": requests.counts,
        "generated_counts": requests.generated_counts,
        "prompt_tokens": requests.prompt_tokens,
        "output_tokens": requests.output_tokens,
        "conversations": keyed_names[name_at],
    }
    header = {
        "key_id": hashlib.blake2b(key=secret, person=b"key id", digest_size=8).hexdigest(),
        "block_tokens": reading.block_tokens,
        "partial_blocks": reading.partial_blocks,
        "generated": reading.options.cache_generated,
        "evidence": reading.evidence,
        "rows": reading.rows,
        "left_out": dict(+reading.left_out),
        "time_unit_guessed": reading.time_unit_guessed,
        "log_format": log.format,
        "source_sha256": [source.sha256 for source in log.sources],
        "assumptions": reading.assumptions(),
        "warnings": reading.assumptions(only_warnings=True),
    }
    arrays |= {name: requests.extras[name] for name in EXTRAS if name in requests.extras}
    arrays |= {} if reading.times_ns is None else {"times_ns": reading.times_ns}
    with place.writing() as partial:
        write_converted(partial, header, arrays, (own for _, own in blocks()))
        sha256, size_bytes = sha256_file(partial), partial.stat().st_size
    assumptions = (*reading.assumptions(), *reading.private_notes, *reading.private_warnings)
    return Conversion(place.path, sha256, size_bytes, len(requests.counts), reading.block_tokens, assumptions)


@compiled
def _digest_prefixes(
    logged: RawIds,
    kept: Ints,
    fills: Ints,
    reply_fills: Ints,
    counts: Ints,
    generated_counts: Ints,
    scopes: Ints,
    blocks: BlockIds,
    prefixes: RawIds,
) -> None:
    # Hashing the whole prefix hides that two prompts have the same block at different places.
    at = logged_at = 0
    for request in range(len(counts)):
        digest = np.uint64(scopes[request])
        for depth in range(counts[request]):
            is_own = reply_fills[request] and depth >= counts[request] - generated_counts[request]
            fill = np.uint64(reply_fills[request] if is_own else fills[request])
            raw = logged[logged_at + depth] if depth < kept[request] else fill
            prefixes[blocks[at + depth]] = digest = scramble(digest + np.uint64(GOLDEN_RATIO)) ^ raw
        at, logged_at = at + counts[request], logged_at + kept[request]


def _keyed(values: RawIds | Ints, secret: bytes, purpose: bytes) -> RawIds:
    start = hashlib.blake2b(key=secret, person=purpose, digest_size=8)
    data = bytearray(values.astype("<u8").tobytes())
    for at in range(0, len(data), 8):
        digest = start.copy()
        digest.update(data[at : at + 8])
        data[at : at + 8] = digest.digest()
    return np.frombuffer(data, "<u8")
