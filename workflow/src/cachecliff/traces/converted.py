"""The stored block trace: a NumPy .npz archive with a JSON header. docs/traces.md describes it."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from cachecliff.errors import InputError
from cachecliff.evidence import weakest
from cachecliff.files import json_bytes
from cachecliff.jit import compiled
from cachecliff.traces.chain import GOLDEN_RATIO, RawIds, scramble
from cachecliff.traces.files.streams import Stream
from cachecliff.traces.files.table import numbered
from cachecliff.traces.formats.hashes import settle_block_size
from cachecliff.traces.ragged import Ints, batches, gather, offsets_of
from cachecliff.traces.requests import MAX_REPLIES, Log, Reading, Requests
from cachecliff.traces.times import Times
from cachecliff.traces.trace import SourceFile
from cachecliff.traces.tree import MAX_EXPANDED_BLOCKS, BlockIds

NAME = "converted"
FORMAT, VERSION = "cachecliff.trace", 1
# Arrays that a log may lack, by their names among a request's extras.
_EXTRAS = dict.fromkeys(("think_s", "durations_s"), "<f8") | dict.fromkeys(
    ("row", "rejected", "retry", "replies", "max_tokens"), "<i8"
)
_UNITLESS = ("lengths", "turns", "tokens", "openai", "prompts")
_STEPS = "block_steps.npy"
_PER_REQUEST = ("prompt_tokens", "output_tokens", "counts", "generated_counts", "conversations")


def write_converted(path: Path, log: Log, key: bytes) -> None:
    """Blocks are listed a piece at a time, since all at once they may not fit in memory."""
    requests, reading, secret = log.requests, log.reading, hashlib.blake2b(key).digest()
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
    arrays: dict[str, Any] = {
        "hashes": _keyed(prefixes, secret, b"block"),
        "counts": requests.counts,
        "generated_counts": requests.generated_counts,
        "prompt_tokens": requests.prompt_tokens,
        "output_tokens": requests.output_tokens,
        "conversations": keyed_names[name_at],
    }
    header = {
        "format": FORMAT,
        "version": VERSION,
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
    arrays |= {name: requests.extras[name] for name in _EXTRAS if name in requests.extras}
    arrays |= {} if reading.times_ns is None else {"times_ns": reading.times_ns}
    stored = np.frombuffer(json_bytes(header), np.uint8)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in ({"header": stored} | arrays).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
        with archive.open(_STEPS, "w", force_zip64=True) as member:
            shape, last = (int(arrays["counts"].sum()),), np.zeros(1, "<i4")
            npy.write_array_header_1_0(member, {"descr": "<i4", "fortran_order": False, "shape": shape})
            for piece in (own for _, own in blocks() if len(own)):
                member.write(np.diff(piece, prepend=last).astype("<i4").tobytes())
                last = piece[-1:]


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


def read_converted(stream: Stream, reading: Reading) -> Requests:
    file = stream.seekable()
    file.seek(0)
    try:
        with np.load(file, allow_pickle=False) as archive:
            sizes = (member.file_size for member in archive.zip.infolist() if member.filename != _STEPS)
            if max(sizes) > 8 * MAX_EXPANDED_BLOCKS:
                raise ValueError
            header = json.loads(archive["header"].tobytes())
            _adopt(header, stream.name, reading)
            return _requests(archive, header, stream.name, reading)
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError):
        raise InputError(
            f"{stream.name}: is a zip archive but no whole converted trace. Convert the log again."
        ) from None


def _adopt(header: dict[str, Any], name: str, reading: Reading) -> None:
    if header["format"] != FORMAT:
        raise ValueError
    if header["version"] > VERSION:
        raise InputError(f"{name}: is a version {header['version']} trace. Upgrade cachecliff to read it.")
    if reading.key_id not in (None, header["key_id"]):
        raise InputError(
            f"{name}: was converted with another key than the file before it, so no block could match. "
            "Convert the logs together, or each with the same --key-file."
        )
    if reading.options.cache_generated and not header["generated"]:
        raise InputError(f"{name}: holds no generated blocks. Convert the log again with --cache-generated.")
    reading.key_id, reading.partial_blocks = header["key_id"], bool(header["partial_blocks"])
    reading.evidence = weakest([reading.evidence, header["evidence"]])
    reading.note(
        f"Converted from a {header['log_format']} log of SHA-256 {', '.join(header['source_sha256'])}."
    )
    reading.left_out.update(
        {str(what): int(count) for what, count in dict(header.get("left_out", {})).items()}
    )
    # A trace from release 0.1.0 says only in words that nothing settled the unit of its times.
    is_usual = any("as is usual in this format" in assumption for assumption in header["assumptions"])
    reading.time_unit_guessed |= bool(
        header.get("time_unit_guessed", is_usual and header["log_format"] in _UNITLESS)
    )
    for assumption in header["assumptions"]:
        say = reading.warn if assumption in header.get("warnings", ()) else reading.note
        say(f"On converting: {assumption}")


def _requests(archive: Any, header: dict[str, Any], name: str, reading: Reading) -> Requests:
    block_tokens = header["block_tokens"]
    columns = {key: archive[key].astype(np.int64, casting="safe") for key in _PER_REQUEST}
    counts, generated = columns["counts"], columns["generated_counts"]
    times = archive["times_ns"].astype(np.int64, casting="safe") if "times_ns" in archive else []
    hashes = archive["hashes"].astype(np.uint64, casting="safe", copy=False)
    extras = {key: archive[key].astype(_EXTRAS[key], casting="safe") for key in _EXTRAS if key in archive}
    # The compiled loops check no bounds, so the counts must be right before they get there.
    if (
        {column.shape for column in (columns | extras).values()} != {(counts.size,)}
        or np.shape(times) not in ((0,), counts.shape)
        or hashes.ndim != 1
        or not ((generated >= 0) & (generated <= counts) & (counts <= len(hashes))).all()
        or columns["prompt_tokens"].min() < 0
        or not all(1 <= each <= MAX_REPLIES for each in np.unique(extras.get("replies", 1)))
        or block_tokens < 1
    ):
        raise ValueError
    extras["row"] = extras.get("row", np.arange(len(counts))) + reading.rows
    reading.rows += int(header.get("rows", len(counts)))
    if not reading.options.cache_generated:
        columns |= {"counts": counts - generated, "generated_counts": np.zeros_like(counts)}
    kept, tips = columns["counts"], np.empty(len(counts), np.int32)
    for rows, blocks in _blocks(archive.zip, counts):
        ids = gather(hashes[blocks], offsets_of(counts[rows])[:-1], kept[rows])
        tips[rows] = reading.logged.add(ids, kept[rows])
    return Requests(
        place=numbered(f"{name}, request", range(1, len(counts) + 1)),
        times=times,
        ids=hashes[:0].copy(),
        scopes=np.zeros_like(counts),
        extras=extras | {"tip": tips, "kept": kept, "block_size": np.full_like(counts, block_tokens)},
        **columns,
    )


def _blocks(archive: zipfile.ZipFile, counts: Ints) -> Iterator[tuple[slice, Ints]]:
    with archive.open(_STEPS) as member:
        npy.read_magic(member)
        shape, _, dtype = npy.read_array_header_1_0(member)
        if shape != (counts.sum(),) or dtype.kind != "i":
            raise ValueError
        last = 0
        for rows in batches(counts):
            size = int(counts[rows].sum())
            blocks = last + np.cumsum(np.frombuffer(member.read(size * dtype.itemsize), dtype, size))
            last = int(blocks[-1]) if size else last
            yield rows, blocks


def finish_converted(
    requests: Requests, times: Sequence[Times], sources: Sequence[SourceFile], reading: Reading
) -> None:
    untimed = [source.name for source, column in zip(sources, times, strict=True) if not len(column)]
    if untimed and len(untimed) < len(sources):
        raise InputError(f"{untimed[0]}: has no times, though other files do. Read them apart.")
    reading.times_ns = None if untimed else np.concatenate(times)
    settle_block_size(requests, reading, usually_partial=reading.partial_blocks)
